#include "oxcart/detail/future_base.h"

#include "peer/dispatcher.h"
#include "peer/promise.h"

namespace oxcart::detail {

bool FutureBase::wait(Deadline until) const {
  // A coroutine has no deadline of its own, so this wait would be for good.
  if (!dispatcher_ && until.time == rpc::kNever && Dispatcher::is_callback_thread() && !done()) {
    throw rpc::Error(rpc::ErrorKind::kOther,
                     "waiting for a coroutine here could deadlock: this is the thread that resumes "
                     "coroutines. Use co_await");
  }
  return future_.wait(until.time, until.interrupt);
}

Tree FutureBase::tree(Deadline until) const {
  if (wait(until)) return future_.result();
  throw rpc::Error(rpc::ErrorKind::kTimeout, "no result came in time; the call goes on", true);
}

void FutureBase::when_done(std::function<void()> callback) const {
  if (done()) return callback();
  if (dispatcher_) return future_.on_done(dispatcher_->defer(std::move(callback)));
  future_.on_done([callback = std::move(callback)] { Dispatcher::run_callback(callback, {}); });
}

CoroutineBase::CoroutineBase() : promise_(std::make_shared<Promise>()) {}

CoroutineBase::~CoroutineBase() {
  if (result_) {
    promise_->settle(std::move(*result_), thrown_);
  } else {
    promise_->settle(rpc::Error(rpc::ErrorKind::kOther, "the coroutine ended without a result"),
                     thrown_);
  }
}

}  // namespace oxcart::detail
