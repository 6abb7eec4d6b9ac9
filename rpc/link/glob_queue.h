#pragma once

#include <memory>
#include <optional>
#include <string>

#include "link/destination.h"
#include "link/link.h"

namespace oxcart::rpc {

/// Where routed calls wait while their glob or name has no match to take them. They hold credit and
/// time out here as they would in a link's backlog. Any thread may use it.
class GlobQueue final : public Destination, public std::enable_shared_from_this<GlobQueue> {
 public:
  GlobQueue(std::shared_ptr<NodeState> node_state, std::string pattern);

  bool adopt(OutgoingCalls::Unsent& call) override;
  bool cancel(CallId id) override;
  bool is_busy() const override;
  void say_goodbye(const Error& reason) override;

  bool is_empty() const;
  /// The terms of the call that `hand_over` would move.
  std::optional<OutgoingCalls::Unsent> peek();
  /// While calls are being handed over, a new one waits until the queue is empty and then looks for
  /// a match itself. So it neither overtakes them, nor gets past the flow control of the matches.
  void set_handing_over(bool is_handing_over);
  /// Moves the first call to `match`, if there still is one and that still takes calls.
  void hand_over(Link& match, bool has_other_matches);

  /// Fails the calls that are due. An idle queue retires, unless the glob `is_in_use`.
  SweepReport sweep(const SweepInput& input, bool is_in_use);
  void add_to(NodeStats& stats) const;

 private:
  OutgoingCalls& outgoing() OXCART_REQUIRES(mutex_) override { return calls_; }
  Intake intake(const Submission& submission) const OXCART_REQUIRES(mutex_) override;
  void send(CallId id, Submission& submission, HeldLock& lock) OXCART_RELEASE(mutex_) override;

  void enqueue(CallId id, OutgoingMessage& message, TimePoint deadline) OXCART_EXCLUDES(mutex_);
  /// Applies `change` to the calls under the lock, and then tells their callers.
  template <typename Change>
  void update(const Change& change);

  OutgoingCalls calls_ OXCART_GUARDED_BY(mutex_);  // It is never opened, so all are in its backlog.
  bool is_handing_over_ OXCART_GUARDED_BY(mutex_) = false;
  bool has_call_in_transit_ OXCART_GUARDED_BY(mutex_) = false;  // No new one may pass it.
};

}  // namespace oxcart::rpc
