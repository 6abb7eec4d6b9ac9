#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "link/call_state.h"
#include "process.h"
#include "protocol/link_protocol.h"
#include "service.h"

namespace oxcart::rpc::simulator {

/// A call that has its credit.
struct FakeCall : CallState {
  Record* record = nullptr;
  std::weak_ptr<FakeLink> link;
  std::vector<std::string> lent;
  std::deque<Message> items;  ///< They have come, and have not been taken.
};

/// Drives a `LinkProtocol` as rpc/link/link.cc and rpc/link/connection.cc do.
class FakeLink : public std::enable_shared_from_this<FakeLink> {
 public:
  FakeLink(Process& process, std::string name);
  /// Finds it or adds it.
  static std::shared_ptr<FakeLink> to(Process& process, const std::string& name);

  const std::string& name() const { return name_; }
  LinkProtocol& protocol() { return protocol_; }
  /// The other end's IP address.
  const std::string& host() const { return host_; }

  /// Null while there is no credit.
  std::shared_ptr<FakeCall> submit(Record& record, OutgoingCalls::WaiterId& turn);
  void leave(const Record& record, OutgoingCalls::WaiterId turn);
  void stop_expecting_grant(const Record& record);
  void hand_over(FakeLink& target);
  void send_item(const FakeRequest& request);
  void reply(FakeRequest& request);
  void fail(FakeRequest& request, const Error& error);

  void attach(FakeSocket socket, const Agreement& agreement, bool shares_memory);
  /// Writes and reads what it can.
  void pump();
  /// Throws if the other end should have been given up by now.
  void check_failure_detection() const;

  /// Applies `change` to the `LinkProtocol`, and carries out what comes of it.
  template <typename Change>
  void update(const Change& change) {
    Effects effects;
    try {
      change(effects);
    } catch (const Refused&) {
      settle(effects);
      throw;
    }
    settle(effects);
  }

 private:
  struct Connection;
  // What the unanswered calls to one function hold.
  struct Held {
    std::uint64_t calls = 0;
    std::uint64_t bytes = 0;
  };

  OutgoingMessage prepare(const Content& content, std::vector<std::string>* lent);
  void send(FakeCall& call, CallId id, OutgoingMessage& message);
  void receive(Frame& frame);
  void receive_request(Frame& frame);
  Held held_by(std::string_view function) const;
  void check_credit(std::string_view function) const;
  void check_budget() const;
  void tell_budget(const Frame& frame);
  void deliver_commands();
  void mark_answered(FakeRequest& request);
  void settle(Effects& effects);
  void finish(Effects::Ending& ending);

  Process& process_;
  World& world_;
  const std::string name_;
  LinkProtocol protocol_;
  std::shared_ptr<Connection> connection_;
  std::string host_;
  LinkProtocol::State last_state_ = LinkProtocol::State::kDown;
  std::uint64_t last_stream_ = 0;
  TimePoint last_heard_;
  // These belong to the present stream.
  std::map<CallId, Record*> unanswered_;
  std::uint64_t life_ = 0;  // See `Record::life`.
  bool has_grants_ = false;
  bool has_modes_ = false;
  std::map<std::int32_t, std::uint64_t> last_in_queue_;  // A call's admission, by priority.
};

}  // namespace oxcart::rpc::simulator
