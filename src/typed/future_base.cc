#include "oxcart/detail/future_base.h"

#include "oxcart/tree/detail/framework.h"
#include "runtime/coroutines.h"
#include "runtime/dispatcher.h"
#include "runtime/promise.h"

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
  future_.on_done(
      [callback = std::move(callback)] { Dispatcher::run_callback(callback, nullptr); });
}

void FutureBase::resume_when_done(std::coroutine_handle<> waiter, Coroutines* owner) const {
  // One that awaits a coroutine ends after it, since that may refer to its locals.
  if (!dispatcher_) return when_done(waiter);
  when_done((owner != nullptr ? *owner : dispatcher_->coroutines()).suspend(waiter));
}

struct CoroutineBase::ThreadState {
  void swap_modes() const {
    if (modes) modes->swap_with_thread();
  }

  // The thread's while the coroutine runs, and its own while it does not.
  std::unique_ptr<ThreadModes> modes = Framework::current().copy_modes();
  std::optional<Coroutines::Scope> scope;  // While it runs.
};

CoroutineBase::CoroutineBase()
    : thread_(std::make_unique<ThreadState>()), promise_(std::make_shared<Promise>()) {
  thread_->scope.emplace(Coroutines::current());
  if (Coroutines::current() == nullptr) return;
  owner_ = Coroutines::current()->shared_from_this();
  owner_->enter();
}

void CoroutineBase::enter_thread() {
  if (!thread_->scope) {
    thread_->scope.emplace(owner_.get());
    thread_->swap_modes();
    if (owner_) owner_->enter();
  }
  if (owner_) owner_->check_not_cancelled();
}

std::shared_ptr<void> CoroutineBase::leave_thread() {
  thread_->swap_modes();
  thread_->scope.reset();
  if (!owner_) return nullptr;
  return {nullptr, [owner = owner_](void*) { owner->leave(); }};
}

CoroutineBase::~CoroutineBase() {
  const std::shared_ptr<void> running = thread_->scope ? leave_thread() : nullptr;
  if (result_) {
    promise_->settle(std::move(*result_), thrown_);
  } else {
    promise_->settle(rpc::Error(rpc::ErrorKind::kOther, "the coroutine ended without a result"),
                     thrown_);
  }
}

}  // namespace oxcart::detail
