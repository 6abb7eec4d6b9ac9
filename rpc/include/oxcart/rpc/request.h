#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "oxcart/rpc/call_mode.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/flow.h"
#include "oxcart/rpc/message.h"

namespace oxcart::rpc {

class Link;

/// One life of the link to a caller. It outlasts cuts, and ends when the caller is lost.
struct CallerLife {
  auto operator<=>(const CallerLife&) const = default;

  const void* key = nullptr;  ///< See `Request::caller_key`.
  std::uint64_t count = 0;
};

/// The server's end of a call. It is answered exactly once: the first `reply` or `fail` counts,
/// and the destructor fails a request that has had neither. One thread uses it at a time.
class Request {
 public:
  enum class Status : std::uint8_t { kWanted, kExpired, kCancelled, kCallerLost };

  explicit Request(std::shared_ptr<Link> link) : link_(std::move(link)) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request();

  // NOLINTNEXTLINE(misc-new-delete-overloads): the sized `delete` is its pair.
  static void* operator new(std::size_t size);
  static void operator delete(void* memory, std::size_t size);

  /// The caller chooses it. Oxcart's nodes all but never choose the same one.
  std::uint64_t id() const { return call_; }
  const std::string& caller() const;
  /// The same for all of one caller's unanswered requests, and for no other caller's.
  const void* caller_key() const { return link_.get(); }
  CallerLife caller_life() const { return {link_.get(), stream_}; }
  CallMode mode() const { return mode_; }
  /// Whether it was made through a glob that has other matches. If it would have to wait long for
  /// something that they may have, it can then be failed with `kMoved`.
  bool may_move() const { return may_move_; }
  const Flow& flow() const { return *flow_; }
  std::int32_t priority() const { return priority_; }
  TimePoint arrival() const { return arrival_; }
  TimePoint deadline() const { return deadline_; }
  Message& message() { return message_; }

  /// False once the caller has cancelled, run out of time or gone. The call must not start then.
  bool wanted(TimePoint now) const { return !abandoned_.load() && now < deadline_; }
  /// Why it is not `wanted`, in which case an answer reaches nobody. Ask before answering.
  Status status(TimePoint now) const { return wanted(now) ? Status::kWanted : why_unwanted(); }
  bool answered() const { return answered_; }

  /// A payload past the link's message limit reaches the caller as an error, and then this returns
  /// false. A caller that has just read the clock can pass `now`.
  bool reply(const Payload& payload, TimePoint now = Clock::now());
  void fail(const Error& error);
  /// Answers a request that is no longer `wanted`, which returns its credit.
  void drop();

  // For `CallMode::kStream`. The items are followed by a `reply`, which is ignored, or a `fail`.

  const Flow& item_flow() const { return *item_flow_; }
  /// The flow must not be paused. A payload past the link's message limit fails the request.
  void send_item(const Payload& payload, TimePoint now = Clock::now());

 private:
  friend class Link;

  Status why_unwanted() const;

  std::shared_ptr<Link> link_;
  std::shared_ptr<const Flow> flow_;  // Null until the link has admitted the request.
  std::shared_ptr<const Flow> item_flow_;
  std::uint64_t stream_ = 0;
  std::uint64_t call_ = 0;
  std::int32_t priority_ = 0;
  TimePoint arrival_;
  TimePoint deadline_;
  Message message_;
  std::atomic<bool> abandoned_{false};
  CallMode mode_ = CallMode::kCall;
  bool may_move_ = false;
  bool is_load_ = true;
  bool answered_ = false;
};

/// Takes a node's requests. Its methods run on whichever thread is reading the links, so they must
/// not block. Requests come one at a time, in the order of arrival. With several
/// `NodeOptions::readers`, that holds for each caller. One caller's requests of one priority arrive
/// in the order sent if their functions are the same, or share a queue.
class Service {
 public:
  virtual ~Service() = default;
  virtual void on_request(std::string_view function, std::unique_ptr<Request> request) = 0;
  /// `count` more requests are no longer wanted. They hold credit until they are dropped.
  virtual void on_abandoned(std::size_t count) = 0;
  /// Some flows are no longer paused.
  virtual void on_resumed() = 0;
  /// The link to a peer has ended. The key is that of its requests, if it made any.
  virtual void on_departed(const void* /*caller_key*/) {}
  /// The same event, for a service that keeps something for its callers. That life's requests are
  /// no longer wanted by now.
  virtual void on_life_ended(CallerLife caller) { on_departed(caller.key); }
};

}  // namespace oxcart::rpc
