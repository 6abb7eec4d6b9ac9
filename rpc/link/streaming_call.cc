#include "link/streaming_call.h"

#include <thread>
#include <utility>

#include "link/link.h"
#include "link/resend.h"
#include "oxcart/rpc/item_reader.h"

namespace oxcart::rpc {

std::vector<FutureState::Callback> StreamingCall::add_item(Message item) {
  const Lock lock(mutex_);
  resend.reset();  // Another attempt would repeat this item.
  items_.push_back(std::move(item));
  if (items_.size() == 1) destination->node_state().poller.notify_all(signal);
  return std::exchange(on_ready_, {});
}

void StreamingCall::run_callbacks() {
  Lock lock(mutex_);
  const std::vector<Callback> due = std::exchange(on_ready_, {});
  lock.unlock();
  for (const Callback& callback : due) callback();
}

bool StreamingCall::is_ready() {
  destination->node_state().check_not_inherited();
  const Lock lock(mutex_);
  return !items_.empty() || done();
}

std::optional<Message> StreamingCall::take() {
  destination->node_state().check_not_inherited();
  Lock lock(mutex_);
  if (items_.empty()) return std::nullopt;
  std::optional<Message> item = std::move(items_.front());
  items_.pop_front();
  ++taken_;
  unreported_ += item_cost(message_bytes(*item));
  if (unreported_ < kItemWindow / 4) return item;
  const std::uint32_t cost = std::exchange(unreported_, 0);
  lock.unlock();
  // It has had items, so it has left any glob's queue.
  const auto [link, present_id] = whereabouts();
  static_cast<Link&>(*link).on_items_read(present_id, cost);
  return item;
}

bool StreamingCall::set_timeout(Duration timeout) {
  destination->node_state().check_not_inherited();
  for (;; std::this_thread::yield()) {  // Another thread may be moving or ending it.
    Lock lock(mutex_);
    if (!items_.empty() || done()) return false;
    const std::uint64_t taken = taken_;
    const TimePoint deadline = after(Clock::now(), timeout);
    if (resend) resend->set_deadline(deadline);
    lock.unlock();
    const auto [holder, present_id] = whereabouts();
    if (holder->await_item(present_id, taken, deadline)) return true;
  }
}

void StreamingCall::wait_until_ready(Interrupt interrupt) {
  for (std::uint32_t seen = signal.epoch(); set_timeout(timeout_); seen = signal.epoch()) {
    try {
      destination->node_state().poller.wait(signal, seen, kNever, interrupt);
    } catch (...) {
      stop_waiting();
      throw;
    }
  }
}

void StreamingCall::on_ready(Callback callback) {
  if (!set_timeout(timeout_)) return callback();
  // The callback may run at once, and destroy the last reader.
  const std::shared_ptr<Destination> holder = destination;
  Lock lock(mutex_);
  if (!items_.empty() || done()) {
    lock.unlock();
    return callback();
  }
  on_ready_.push_back(std::move(callback));
  lock.unlock();
  holder->node_state().poller.step_away();
}

void StreamingCall::stop_waiting() {
  set_timeout(Duration::max());
  destination->node_state().poller.notify_all(signal);
  run_callbacks();
}

void StreamingCall::discard() {
  if (destination->node_state().inherited()) return;
  cancel();
  std::deque<Message> unread;
  const Lock lock(mutex_);
  unread.swap(items_);
}

bool ItemReader::is_ready() const { return call_->is_ready(); }

std::optional<Message> ItemReader::take() const { return call_->take(); }

void ItemReader::wait(Interrupt interrupt) const { call_->wait_until_ready(interrupt); }

void ItemReader::on_ready(std::function<void()> callback) const {
  call_->on_ready(std::move(callback));
}

void ItemReader::stop_waiting() const { call_->stop_waiting(); }

Future ItemReader::call() const { return Future(call_); }

void ItemReader::close() const { call_->discard(); }

}  // namespace oxcart::rpc
