#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "groups/agreement/effects.h"
#include "world.h"

namespace oxcart::rpc::simulator {

/// What answers the calls to a `FakePeer`.
class CallHandler {
 public:
  virtual ~CallHandler() = default;
  /// The payload lasts until the request is answered or abandoned.
  virtual void on_request(RequestId request, const std::string& caller, std::string_view verb,
                          const Payload& payload) = 0;
  virtual void on_abandoned(RequestId request) = 0;
};

/// One life of a named peer.
struct FakePeer {
  std::string name;
  CallHandler* handler = nullptr;
  bool is_alive = true;
  bool is_redialling = false;
  TimePoint frozen_until{};
};

/// Carries whole calls between peers, and promises no more than the RPC layer does. Requests with
/// one verb keep their order, and nothing else does. A link that is lost drops what is in flight,
/// and each end notices in its own time. A call to a name that has no link waits for one.
class CallNetwork {
 public:
  using Answer = std::variant<wire::Packet, Error>;
  using OnEnd = std::function<void(const CallOutcome&)>;

  static constexpr Duration kDeadAfter = 1s;
  static constexpr Duration kLongestDelay = 100ms;

  explicit CallNetwork(World& world) : world_(world) {}

  /// No living peer may have that name.
  FakePeer& add_peer(std::string name) { return peers_.emplace_back(FakePeer{std::move(name)}); }
  FakePeer* find(std::string_view name);

  /// Runs `task` on that peer, unless it has died by then. A frozen peer runs it once it thaws.
  void schedule(FakePeer& peer, TimePoint time, std::function<void()> task);
  /// Stops early once `is_done` holds. Returns whether it does.
  bool run_for(Duration length, const std::function<bool()>& is_done = nullptr);

  /// The server knows the call by the same id. `on_end` is not run for a call that is cancelled.
  RequestId call(FakePeer& from, std::string to, std::string_view verb, wire::Packet packet,
                 Duration timeout, OnEnd on_end);
  void cancel(RequestId id);
  void answer(RequestId id, Answer answer);

  // Faults.
  void kill(FakePeer& peer);
  void freeze(FakePeer& peer, Duration length);
  void partition(FakePeer& one, const FakePeer& other, Duration length);

 private:
  struct Route;

  struct CallInFlight {
    FakePeer* from;
    std::string to;
    std::string_view verb;
    wire::Packet packet;
    OnEnd on_end;                    // Empty once the call has ended for its caller.
    std::shared_ptr<Route> route{};  // Null until it is sent.
    FakePeer* server = nullptr;
    TimePoint arrival{};
    bool is_held = false;  // Its server has it, and has neither answered nor seen it abandoned.
  };

  using PeerAndName = std::pair<const FakePeer*, std::string>;

  TimePoint after_delay() { return world_.now + world_.random.up_to(kLongestDelay); }
  std::shared_ptr<Route> route_of(FakePeer& from, const std::string& to);
  void send_waiting(FakePeer& from);
  void deliver(RequestId id);
  void end(RequestId id, const CallOutcome& outcome);
  void abandon(RequestId id);
  void forget_if_over(RequestId id);
  void lose(const std::shared_ptr<Route>& route, Duration noticed_within);
  void lose_all(const FakePeer& peer, Duration noticed_within);
  void notice_loss(FakePeer& peer, const std::string& other, const Route& route);

  World& world_;
  std::list<FakePeer> peers_;
  std::multimap<TimePoint, std::pair<FakePeer*, std::function<void()>>> tasks_;
  std::map<RequestId, CallInFlight> calls_;
  std::uint64_t last_call_ = 0;
  // These two are only looked up, so that no order depends on an address.
  std::map<PeerAndName, std::shared_ptr<Route>> routes_;
  std::map<PeerAndName, TimePoint> partitioned_until_;
};

}  // namespace oxcart::rpc::simulator
