#include "link/destination.h"

#include <algorithm>
#include <chrono>
#include <new>

#include "link/resend.h"
#include "os/memory.h"
#include "oxcart/base/random.h"

namespace oxcart::rpc {
namespace {

// A caller that waits for credit reviews its choices this often.
constexpr Duration kReviewEvery = std::chrono::milliseconds(50);

OutgoingBlock prepare_block(const Payload& payload, std::size_t index, Arena* arena,
                            Blocks blocks) {
  const std::string_view bytes = payload.blocks[index];
  if (payload.keeper) return {bytes, {payload.keeper, const_cast<char*>(bytes.data())}, nullptr};
  OutgoingBlock block{bytes, payload.gifts.empty() ? nullptr : payload.gifts[index], nullptr};
  if (arena != nullptr) {
    block.placement = arena->placement_of(block.copy);
    if (!block.placement) block.placement = arena->place(bytes);
  }
  if (!block.placement && !block.copy && blocks == Blocks::kCopied) {
    block.copy = copy_to_block(bytes).data;
    block.bytes = {block.copy.get(), bytes.size()};
  }
  return block;
}

}  // namespace

OutgoingMessage prepare_message(const Payload& payload, Arena* arena, Blocks blocks) {
  OutgoingMessage message{payload.schema, payload.body};
  if (message.content_bytes() > kMaxContentBytes) message.keep();
  message.blocks.reserve(payload.blocks.size());
  for (std::size_t i = 0; i < payload.blocks.size(); ++i) {
    message.blocks.push_back(prepare_block(payload, i, arena, blocks));
  }
  return message;
}

CallId Destination::random_first_id() { return random_id() / 2; }

bool Destination::submit(Submission& submission, const std::shared_ptr<CallState>& call) {
  std::optional<CallId> id;
  try {
    HeldLock lock(mutex_);
    id = wait_for_credit(submission, call);
    if (!id) return false;
    call->id = *id;
    send(*id, submission, lock);
  } catch (const std::bad_alloc&) {
    if (id) cancel(*id);
    throw;
  }
  return true;
}

bool Destination::await_item(CallId id, std::uint64_t taken, TimePoint deadline) {
  HeldLock lock(mutex_);
  if (!outgoing().await_item(id, taken, deadline)) return false;
  lock.unlock();
  node_state_->sweep.ring_by(deadline);
  return true;
}

std::optional<CallId> Destination::wait_for_credit(Submission& submission,
                                                   const std::shared_ptr<CallState>& call) {
  OutgoingCalls& calls = outgoing();
  const CallTerms& terms = submission.terms;
  OutgoingCalls::WaiterId waiter = 0;
  const auto stop_waiting = [&] {
    if (waiter == 0) return;
    calls.leave(terms, waiter);
    wake_waiting_callers();
  };
  std::optional<CallId> id;
  try {
    for (TimePoint next_interrupt, next_review;;) {
      if (closed_) throw Error(*closed_);
      const Intake verdict = is_retired_ ? Intake::kLookAgain : intake(submission);
      if (verdict == Intake::kLookAgain) break;
      const bool reviews = next_review != TimePoint() && submission.now >= next_review;
      if (reviews) calls.stop_expecting_grant(terms);
      if (verdict == Intake::kAccept) id = calls.begin(terms, call, waiter);
      if (id) break;
      if (submission.now >= terms.deadline && reviews) throw calls.overloaded(terms);
      const std::uint32_t seen = credit_returned_.epoch();

      const Unlock unlocked(mutex_);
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
    stop_waiting();
    throw;
  }
  stop_waiting();
  return id;
}

// Every call is done before any callback runs, since a callback may look at the others.
void Destination::finish(std::vector<Effects::Ending>& ended) {
  std::vector<FutureState::Callback> callbacks;
  for (auto& [call, outcome] : ended) {
    Error* const error = std::get_if<Error>(&outcome);
    if (const std::shared_ptr<Resend> resend = error != nullptr ? call->resend : nullptr) {
      if (resend->send_again(call, *error, *this)) continue;
      *error = resend->conclude(*error);
    }
    call->finish(std::move(outcome), name_, callbacks);
    node_state_->poller.notify_all(call->signal);
  }
  for (const auto& callback : callbacks) callback();
}

}  // namespace oxcart::rpc
