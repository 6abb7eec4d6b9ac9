// The calling side of a `Link`.

#include <new>
#include <utility>

#include "link/link.h"

namespace oxcart::rpc {

Destination::Intake Link::intake(const Submission& submission) const {
  if (submission.life) {
    return submission.life == protocol_.life() ? Intake::kAccept : Intake::kLookAgain;
  }
  return submission.is_best && !protocol_.takes_calls() ? Intake::kLookAgain : Intake::kAccept;
}

void Link::send(CallId id, Submission& submission, HeldLock& lock) {
  OutgoingMessage message = prepare(*submission.payload, submission.blocks, submission.now);
  send_prepared(id, message, submission.terms.deadline, submission.now, lock);
}

void Link::send_prepared(CallId id, OutgoingMessage& message, TimePoint deadline, TimePoint now,
                         HeldLock& lock) {
  OutgoingCalls& calls = protocol_.outgoing();
  const bool must_be_found = protocol_.state() != LinkProtocol::State::kUp && !calls.has_backlog();
  ++calls_sent_;
  Effects effects;
  update(lock, effects, [&](Effects&) { calls.send(id, message, now, effects); });
  if (must_be_found) node_state_->sweep_soon();
  node_state_->sweep.ring_by(deadline);
}

std::uint64_t Link::life() const {
  const HeldLock lock(mutex_);
  return protocol_.life();
}

void Link::close_session(Submission& submission, const std::shared_ptr<CallState>& call,
                         bool has_opened) {
  HeldLock lock(mutex_);
  if (closed_ || intake(submission) != Intake::kAccept) return;
  if (has_opened) protocol_.outgoing().on_session_closed(submission.terms.function);
  call->id = protocol_.outgoing().adopt(submission.terms, call);
  send(call->id, submission, lock);
}

void Link::on_items_read(CallId id, std::uint32_t cost) {
  const HeldLock lock(mutex_);
  protocol_.outgoing().on_items_read(id, cost);
}

bool Link::adopt(OutgoingCalls::Unsent& call) {
  HeldLock lock(mutex_);
  if (!protocol_.takes_calls()) return false;
  call.terms.function = call.function;
  const CallId id = protocol_.outgoing().adopt(call.terms, call.call);
  call.call->move_to(shared_from_this(), id);
  send_prepared(id, call.message, call.terms.deadline, Clock::now(), lock);
  return true;
}

// If the shared memory goes while the lock is released, the protocol forgets the call or request.
// So a placement never reaches a connection other than its own.
OutgoingMessage Link::prepare_large(const Payload& payload, Blocks blocks, TimePoint& now) {
  const std::shared_ptr<Connection> connection = connection_for_blocks();
  OutgoingMessage message;
  {
    const Unlock unlocked(mutex_);
    message = prepare_message(payload, connection ? connection->stream().arena() : nullptr, blocks);
  }
  now = Clock::now();
  return message;
}

std::shared_ptr<Connection> Link::connection_for_blocks() {
  if (protocol_.state() != LinkProtocol::State::kUp || !connection_) return nullptr;
  if (connection_->stream().arena() != nullptr && next_trim_ == kNever) {
    next_trim_ = Clock::now() + Arena::kTrimEvery;
    node_state_->sweep.ring_by(next_trim_);
  }
  return connection_;
}

Block Link::allocate(std::size_t size) {
  HeldLock lock(mutex_);
  const std::shared_ptr<Connection> connection = connection_for_blocks();
  lock.unlock();
  Arena* const arena = connection ? connection->stream().arena() : nullptr;
  return arena != nullptr ? arena->reserve(size) : Block();
}

void Link::copy_borrowed(CallId id) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    try {
      protocol_.copy_borrowed(id);
    } catch (const std::bad_alloc&) {
      protocol_.end("there was no memory to keep a call that had ended", effects);
    }
  });
}

bool Link::cancel(CallId id) {
  bool has_ended = false;
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    protocol_.outgoing().cancel(id, Clock::now(), effects);
    has_ended = !effects.ended.empty();
  });
  return has_ended;
}

std::optional<Replica> Link::as_replica(std::string_view function, TimePoint now) {
  const HeldLock lock(mutex_);
  return protocol_.as_replica(function, now);
}

}  // namespace oxcart::rpc
