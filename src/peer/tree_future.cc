#include "oxcart/detail/tree_future.h"

#include "codec/decoder.h"
#include "functions/function.h"
#include "peer/promise.h"

namespace oxcart {

bool TreeFuture::done() const { return call_ ? call_->done() : promise_->done(); }

bool TreeFuture::wait(rpc::TimePoint until, rpc::Interrupt interrupt) const {
  if (!call_) return promise_->wait(until, interrupt);
  if (local_ && !done() && until > rpc::Clock::now()) local_->check_can_wait();
  return call_->wait(until, interrupt);
}

bool TreeFuture::cancelled() const {
  return call_ && done() && call_->error() != nullptr &&
         call_->error()->kind() == rpc::ErrorKind::kCancelled;
}

void TreeFuture::on_done(std::function<void()> callback) const {
  if (call_) return call_->on_done(std::move(callback));
  promise_->on_done(std::move(callback));
}

Tree TreeFuture::result() const {
  wait();
  if (call_) return decode(call_->reply(), rules_);
  if (promise_->thrown()) std::rethrow_exception(promise_->thrown());
  if (const auto* error = std::get_if<rpc::Error>(&promise_->outcome())) throw rpc::Error(*error);
  return std::get<Tree>(promise_->outcome());
}

}  // namespace oxcart
