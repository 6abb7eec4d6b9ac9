#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "link/call_state.h"
#include "link/node_state.h"
#include "os/waiter_aware_mutex.h"
#include "oxcart/base/function_ref.h"
#include "protocol/notice.h"
#include "protocol/outgoing_calls.h"
#include "transport/arena.h"

namespace oxcart::rpc {

/// Whether the caller waits until its call has ended, so that a socket can borrow its blocks.
enum class Blocks : std::uint8_t { kCopied, kBorrowed };

/// Makes a payload ready to send. It may copy a great deal, so no lock should be held. Blocks go
/// into `arena`, unless that is null or full.
OutgoingMessage prepare_message(const Payload& payload, Arena* arena, Blocks blocks);

/// What a call is submitted to: the `Link` to one peer, or the `GlobQueue` where calls wait for a
/// match. This is what the two share: waiting for credit, and ending futures with no lock held.
class Destination {
 public:
  struct Submission {
    static Submission of(std::string_view function, const Payload& payload, Duration timeout,
                         Interrupt interrupt, std::int32_t priority, CallMode mode,
                         Blocks blocks = Blocks::kCopied) {
      const TimePoint now = Clock::now();
      return {now,
              {function, message_bytes(payload), after(now, timeout), priority, now, mode},
              &payload,
              blocks,
              interrupt};
    }

    TimePoint now;
    CallTerms terms;
    const Payload* payload;
    Blocks blocks;
    Interrupt interrupt;
    /// Set if another link would do as well. It says whether this one is still worth waiting for.
    FunctionRef<bool(const Destination&)> is_best{};
    /// For a call in a session: the life of the link that it is bound to.
    std::optional<std::uint64_t> life{};
  };

  struct SweepInput {
    TimePoint now;
    /// Explains why a name has no link, for the error of a call that times out.
    std::function<std::string(const std::string& name)> why_unlinked;
    /// Set if every address that was dialled has refused authentication.
    std::optional<std::string> auth_failure;
  };

  struct SweepReport {
    TimePoint next_sweep = kNever;
    std::uint64_t stream = 0;  ///< See `LinkProtocol::stream`.
    std::string host{};
    std::vector<Notice> notices{};
    bool is_up = false;
    bool is_neighbour = false;  ///< It is a link that takes part in discovery.
    bool is_wanted = false;     ///< Calls wait for a link to this name.
    bool is_retired = false;    ///< It was idle, and refuses calls from now on.
  };

  Destination(std::shared_ptr<NodeState> node_state, std::string name)
      : node_state_(std::move(node_state)), name_(std::move(name)) {}
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  virtual ~Destination() = default;

  const std::string& name() const { return name_; }
  NodeState& node_state() const { return *node_state_; }

  /// Returns false if the destination must be looked up again. If it waits, it brings
  /// `submission.now` up to date.
  bool submit(Submission& submission, const std::shared_ptr<CallState>& call);
  /// Takes over a call that has had its wait for credit elsewhere. Returns false, having done
  /// nothing, if it takes no calls.
  virtual bool adopt(OutgoingCalls::Unsent& call) = 0;
  /// Returns whether this ended the call.
  virtual bool cancel(CallId id) = 0;
  /// See `OutgoingCalls::await_item`.
  bool await_item(CallId id, std::uint64_t taken, TimePoint deadline);
  /// Copies what a socket still borrows from that call's caller, so that it may return.
  virtual void copy_borrowed(CallId /*id*/) {}

  // For closing.
  /// Whether a call in either direction has yet to end.
  virtual bool is_busy() const = 0;
  /// Ends the calls, and refuses later ones with `reason`.
  virtual void say_goodbye(const Error& reason) = 0;

 protected:
  using HeldLock = Lock<WaiterAwareMutex>;

  /// What is to become of a new call.
  enum class Intake : std::uint8_t { kAccept, kWait, kLookAgain };

  /// Call ids count up from here. It is random, so that an id tells its call from all others in a
  /// trace.
  static CallId random_first_id();

  virtual OutgoingCalls& outgoing() OXCART_REQUIRES(mutex_) = 0;
  virtual Intake intake(const Submission& submission) const OXCART_REQUIRES(mutex_) = 0;
  /// Sends a call that has its credit, or keeps it until it can be sent.
  virtual void send(CallId id, Submission& submission, HeldLock& lock) OXCART_RELEASE(mutex_) = 0;

  /// Ends the calls that have ended, and wakes the callers that wait for credit.
  void tell_callers(Effects& effects) OXCART_EXCLUDES(mutex_) {
    if (!effects.ended.empty()) finish(effects.ended);
    if (effects.credit_returned) wake_waiting_callers();
  }
  void wake_waiting_callers() { node_state_->poller.notify_all(credit_returned_); }

  const std::shared_ptr<NodeState> node_state_;
  const std::string name_;

  mutable WaiterAwareMutex mutex_;
  std::optional<Error> closed_ OXCART_GUARDED_BY(mutex_);
  bool is_retired_ OXCART_GUARDED_BY(mutex_) = false;

 private:
  std::optional<CallId> wait_for_credit(Submission& submission,
                                        const std::shared_ptr<CallState>& call)
      OXCART_REQUIRES(mutex_);
  void finish(std::vector<Effects::Ending>& ended);

  Signal credit_returned_;
};

}  // namespace oxcart::rpc
