#include "link/call_state.h"

#include <thread>
#include <utility>

#include "link/destination.h"
#include "oxcart/rpc/future.h"

namespace oxcart::rpc {

// The items of a streaming call move the signal too.
bool CallState::wait(TimePoint until, Interrupt interrupt) {
  for (std::uint32_t seen = signal.epoch(); !done(); seen = signal.epoch()) {
    NodeState& node = destination->node_state();
    node.check_not_inherited();
    if (!node.poller.wait(signal, seen, until, interrupt)) return done();
  }
  return true;
}

bool CallState::cancel() {
  if (done()) return false;
  destination->node_state().check_not_inherited();
  for (; !done(); std::this_thread::yield()) {  // Another thread may be moving or ending it.
    const auto [holder, present_id] = whereabouts();
    if (holder->cancel(present_id)) return true;
  }
  return false;
}

std::pair<std::shared_ptr<Destination>, CallId> CallState::whereabouts() {
  const Lock lock(mutex_);
  return moved_to_ ? std::pair(moved_to_, moved_id_) : std::pair(destination, id);
}

void CallState::on_done(Callback callback) {
  if (done()) return callback();
  // The callback may run at once, and destroy the last future.
  const std::shared_ptr<Destination> holder = destination;
  holder->node_state().check_not_inherited();
  FutureState::on_done(std::move(callback));
  holder->node_state().poller.step_away();  // This thread is not going to wait for the reply.
}

void CallState::finish(Outcome&& outcome, std::string_view peer, std::vector<Callback>& due) {
  outcome_ = std::move(outcome);
  if (session) end_in_session();
  const Lock lock(mutex_);
  resend.reset();
  if (observation) {
    observation->observer->on_ended(
        {moved_to_ ? moved_id_ : id, peer, observation->function, observation->start, error()});
  }
  mark_done(due);
}

void CallState::end_in_session() {
  using enum ErrorKind;
  if (const Error* const failure = error()) {
    const ErrorKind kind = failure->kind();
    const bool is_lost = kind == kPeerLost || kind == kNoSuchFunction;
    const bool was_given_up = (kind == kTimeout || kind == kCancelled) && failure->may_have_run();
    if (is_lost || was_given_up || kind == kSessionLost) session->is_in_doubt = true;
    if (is_lost) {
      outcome_ = Error(kSessionLost, std::string("the session is lost: ") + failure->what(),
                       failure->may_have_run());
    }
  }
  --session->in_flight;
}

void CallState::move_to(std::shared_ptr<Destination> link, CallId new_id) {
  const Lock lock(mutex_);
  moved_to_ = std::move(link);
  moved_id_ = new_id;
}

FutureState& Future::state() const { return *call_; }

bool Future::done() const { return call_->done(); }

bool Future::wait(TimePoint until, Interrupt interrupt) const {
  return call_->wait(until, interrupt);
}

bool Future::cancel() const { return call_->cancel(); }

void Future::on_done(std::function<void()> callback) const { call_->on_done(std::move(callback)); }

const Error* Future::error() const { return call_->error(); }

Message& Future::reply() const { return call_->reply(); }

}  // namespace oxcart::rpc
