#include "oxcart/rpc/future.h"

#include <mutex>
#include <thread>

#include "call.h"
#include "link.h"

namespace oxcart::rpc {

bool Future::done() const { return call_->done.load(); }

bool Future::wait(TimePoint until, Interrupt interrupt) const {
  const std::uint32_t seen = call_->signal.epoch();
  if (done()) return true;
  link_->node_state().check_not_inherited();
  return link_->node_state().poller.wait(call_->signal, seen, until, interrupt) || done();
}

bool Future::cancel() const {
  if (done()) return false;
  link_->node_state().check_not_inherited();
  for (; !done(); std::this_thread::yield()) {  // Another thread may be moving or ending it.
    std::unique_lock lock(call_->mutex);
    const std::shared_ptr<Link> link = call_->moved_to ? call_->moved_to : link_;
    const CallId id = call_->id;
    lock.unlock();
    if (link->cancel(id)) return true;
  }
  return false;
}

void Future::on_done(std::function<void()> callback) const {
  if (!done()) link_->node_state().check_not_inherited();
  std::unique_lock lock(call_->mutex);
  if (done()) {
    lock.unlock();
    callback();
    return;
  }
  call_->callbacks.push_back(std::move(callback));
  lock.unlock();
  link_->node_state().poller.step_away();  // This thread is not going to wait for the reply.
}

const Error* Future::error() const { return std::get_if<Error>(&call_->outcome); }

Message& Future::reply() const {
  if (const Error* failure = error()) throw Error(*failure);
  return std::get<Message>(call_->outcome);
}

}  // namespace oxcart::rpc
