#include "link/glob_queue.h"

#include <utility>

namespace oxcart::rpc {

GlobQueue::GlobQueue(std::shared_ptr<NodeState> node_state, std::string pattern)
    : Destination(std::move(node_state), std::move(pattern)),
      calls_(name_, node_state_->options.limits, random_first_id()) {
  calls_.order_by_start();
}

template <typename Change>
void GlobQueue::update(const Change& change) {
  Effects effects;
  try {
    const HeldLock lock(mutex_);
    change(effects);
  } catch (...) {
    tell_callers(effects);
    throw;
  }
  tell_callers(effects);
}

Destination::Intake GlobQueue::intake(const Submission& /*submission*/) const {
  if (!is_handing_over_) return Intake::kAccept;
  return calls_.has_backlog() || has_call_in_transit_ ? Intake::kWait : Intake::kLookAgain;
}

// Blocks are always copied, since the link that gets the call would not know whom they belong to.
void GlobQueue::send(CallId id, Submission& submission,
                     HeldLock& lock) OXCART_NO_THREAD_SAFETY_ANALYSIS {
  lock.unlock();
  OutgoingMessage message = prepare_message(*submission.payload, nullptr, Blocks::kCopied);
  enqueue(id, message, submission.terms.deadline);
}

bool GlobQueue::adopt(OutgoingCalls::Unsent& call) {
  HeldLock lock(mutex_);
  if (closed_ || is_retired_) return false;
  call.terms.function = call.function;
  const CallId id = calls_.adopt(call.terms, call.call);
  call.call->move_to(shared_from_this(), id);
  lock.unlock();
  enqueue(id, call.message, call.terms.deadline);
  return true;
}

void GlobQueue::enqueue(CallId id, OutgoingMessage& message, TimePoint deadline) {
  bool is_first = false;
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    is_first = !calls_.has_backlog();
    calls_.send(id, message, Clock::now(), effects);
  });
  if (is_first) node_state_->sweep_soon();
  node_state_->sweep.ring_by(deadline);
}

bool GlobQueue::cancel(CallId id) {
  bool has_ended = false;
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    calls_.cancel(id, Clock::now(), effects);
    has_ended = !effects.ended.empty();
  });
  return has_ended;
}

bool GlobQueue::is_busy() const {
  const HeldLock lock(mutex_);
  return calls_.is_awaited();
}

void GlobQueue::say_goodbye(const Error& reason) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    closed_ = reason;
    calls_.fail_all(reason, effects);
  });
}

bool GlobQueue::is_empty() const {
  const HeldLock lock(mutex_);
  return !calls_.has_backlog() && !has_call_in_transit_;
}

std::optional<OutgoingCalls::Unsent> GlobQueue::peek() {
  const HeldLock lock(mutex_);
  return calls_.peek_unsent();
}

void GlobQueue::set_handing_over(bool is_handing_over) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    effects.credit_returned = std::exchange(is_handing_over_, is_handing_over) != is_handing_over;
  });
}

void GlobQueue::hand_over(Link& match, bool has_other_matches) {
  HeldLock lock(mutex_);
  std::optional<OutgoingCalls::Unsent> unsent = calls_.take_unsent();
  if (!unsent) return;
  has_call_in_transit_ = true;
  lock.unlock();
  unsent->terms.has_other_matches = has_other_matches;
  const bool is_placed = match.adopt(*unsent) || adopt(*unsent);
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    has_call_in_transit_ = false;
    effects.credit_returned = true;
    if (is_placed) return;
    // The queue has closed meanwhile, and would have ended the call if it had been there.
    unsent->terms.function = unsent->function;
    calls_.adopt(unsent->terms, unsent->call);
    calls_.fail_all(closed_.value(), effects);
  });
}

Destination::SweepReport GlobQueue::sweep(const SweepInput& input, bool is_in_use) {
  SweepReport report;
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    if (input.auth_failure) calls_.fail_backlog(ErrorKind::kAuth, *input.auth_failure, effects);
    report.next_sweep =
        calls_.expire(input.now, [&] { return input.why_unlinked(name_); }, effects);
    report.is_wanted = is_in_use || calls_.has_backlog();
    report.is_retired = is_retired_ = !is_in_use && calls_.is_idle();
  });
  return report;
}

void GlobQueue::add_to(NodeStats& stats) const {
  const HeldLock lock(mutex_);
  calls_.counters().add_to(stats);
}

}  // namespace oxcart::rpc
