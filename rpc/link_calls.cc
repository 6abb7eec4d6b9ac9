// The calling side of a `Link`.

#include <algorithm>
#include <utility>

#include "call.h"
#include "link.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {
namespace {

// A caller that waits for credit reviews its choices this often.
constexpr Duration kReviewEvery = std::chrono::milliseconds(50);

}  // namespace

std::shared_ptr<Call> Link::submit(Submission& submission) {
  auto call = make_recycled<Call>();
  call->observation = node_state_->observer.observe(submission.terms.function);
  Lock lock(mutex_);
  const std::optional<CallId> id = wait_for_credit(submission, call, lock);
  if (!id) return nullptr;
  call->id = *id;
  try {
    OutgoingMessage parcel = prepare(submission.payload, submission.blocks, submission.now, lock);
    send_call(*id, parcel, submission.terms.deadline, submission.now, lock);
  } catch (const std::bad_alloc&) {
    if (lock) lock.unlock();
    cancel(*id);
    throw;
  }
  return call;
}

bool Link::must_look_again(const Submission& submission) const {
  return retired_ || (submission.is_best && !session_.takes_calls()) ||
         (diverts_ && !session_.outgoing().has_backlog());
}

std::optional<CallId> Link::wait_for_credit(Submission& submission,
                                            const std::shared_ptr<Call>& call, Lock& lock) {
  const CallTerms& terms = submission.terms;
  OutgoingCalls::Turn turn = 0;
  const auto leave_queue = [&] {
    if (turn == 0) return;
    if (!lock) lock.lock();
    session_.outgoing().leave(terms, turn);
    node_state_->poller.notify_all(credit_returned_);
  };
  std::optional<CallId> id;
  try {
    for (TimePoint next_interrupt, next_review;; lock.lock()) {
      if (closed_) throw Error(*closed_);
      if (must_look_again(submission)) break;
      const bool reviews = next_review != TimePoint() && submission.now >= next_review;
      if (reviews) session_.outgoing().stop_expecting_grant(terms);
      if (!diverts_) id = session_.outgoing().begin(terms, call, turn);
      if (id) break;
      if (submission.now >= terms.deadline && reviews) throw session_.outgoing().overloaded(terms);
      const std::uint32_t seen = credit_returned_.epoch();
      lock.unlock();
      if (reviews && submission.is_best && !submission.is_best(*this)) break;
      const TimePoint now = Clock::now();
      if (reviews || next_review == TimePoint()) {
        next_review = std::min(now + kReviewEvery, terms.deadline);
      }
      if (submission.interrupt != nullptr && now >= next_interrupt) {
        if (next_interrupt != TimePoint()) submission.interrupt();
        next_interrupt = now + Poller::kInterruptEvery;
      }
      node_state_->poller.wait(credit_returned_, seen, next_review, nullptr);
      submission.now = Clock::now();
    }
  } catch (...) {
    leave_queue();
    throw;
  }
  leave_queue();
  return id;
}

void Link::send_call(CallId id, OutgoingMessage& parcel, TimePoint deadline, TimePoint now,
                     Lock& lock) {
  const bool must_be_found =
      session_.state() != Session::State::kUp && !session_.outgoing().has_backlog();
  ++calls_sent_;
  update(lock, [&](Effects& effects) { session_.outgoing().send(id, parcel, now, effects); });
  if (must_be_found) node_state_->sweep_soon();
  node_state_->sweep.ring_by(deadline);
}

void Link::divert(bool diverts) {
  Lock lock(mutex_);
  if (std::exchange(diverts_, diverts) == diverts) return;
  lock.unlock();
  node_state_->poller.notify_all(credit_returned_);
}

bool Link::hand_over(const std::shared_ptr<Link>& target) {
  Lock lock(mutex_);
  std::optional<OutgoingCalls::Unsent> unsent = session_.outgoing().take_unsent();
  lock.unlock();
  if (!unsent) return false;
  node_state_->poller.notify_all(credit_returned_);

  Lock target_lock(target->mutex_);
  unsent->terms.function = unsent->function;
  const CallId id = target->session_.outgoing().adopt(unsent->terms, unsent->call);
  {
    const std::scoped_lock call_lock(unsent->call->mutex);
    unsent->call->moved_to = target;
    unsent->call->id = id;
  }
  target->send_call(id, unsent->parcel, unsent->terms.deadline, Clock::now(), target_lock);
  return true;
}

void Link::end_loan(CallId id) {
  Lock lock(mutex_);
  update(lock, [&](Effects& effects) {
    try {
      session_.end_loan(id);
    } catch (const std::bad_alloc&) {
      session_.end("there was no memory to keep a call that had ended", effects);
    }
  });
}

bool Link::cancel(CallId id) {
  bool has_ended = false;
  Lock lock(mutex_);
  update(lock, [&](Effects& effects) {
    session_.outgoing().cancel(id, Clock::now(), effects);
    has_ended = !effects.ended.empty();
  });
  return has_ended;
}

std::optional<Replica> Link::as_replica(std::string_view function, TimePoint now) {
  const Lock lock(mutex_);
  return session_.as_replica(function, now);
}

std::optional<OutgoingCalls::Unsent> Link::peek_unsent() {
  const Lock lock(mutex_);
  return session_.outgoing().peek_unsent();
}

}  // namespace oxcart::rpc
