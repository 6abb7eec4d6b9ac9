#include "oxcart/future.h"

#include "codec/decoder.h"
#include "functions/function.h"
#include "peer/promise.h"

namespace oxcart {

bool Future::done() const { return call_ ? call_->done() : promise_->done(); }

bool Future::wait(rpc::TimePoint until, rpc::Interrupt interrupt) const {
  if (!call_) return promise_->wait(until, interrupt);
  if (local_ && !done() && until > rpc::Clock::now()) local_->check_can_wait();
  return call_->wait(until, interrupt);
}

bool Future::cancelled() const {
  return call_ && done() && call_->error() != nullptr &&
         call_->error()->kind() == rpc::ErrorKind::kCancelled;
}

void Future::on_done(std::function<void()> callback) const {
  if (call_) return call_->on_done(std::move(callback));
  promise_->on_done(std::move(callback));
}

Tree Future::result() const {
  wait();
  if (call_) return decode(call_->reply(), rules_);
  if (const auto* error = std::get_if<rpc::Error>(&promise_->outcome())) throw rpc::Error(*error);
  return std::get<Tree>(promise_->outcome());
}

}  // namespace oxcart
