#include "oxcart/detail/coroutine.h"

#include "oxcart/tree/detail/framework.h"
#include "runtime/coroutines.h"
#include "runtime/dispatcher.h"
#include "runtime/promise.h"

namespace oxcart::detail {
namespace {

class CoroutinePromise final : public Promise {
 public:
  bool wait(TimePoint until, Interrupt interrupt) override {
    // A coroutine has no deadline of its own, so this wait would be for good.
    if (until == kNever && Dispatcher::is_callback_thread() && !done()) {
      throw rpc::Error(rpc::ErrorKind::kOther,
                       "waiting for a coroutine here could deadlock: this is the thread that "
                       "resumes coroutines. Use co_await");
    }
    return Promise::wait(until, interrupt);
  }
};

}  // namespace

void when_done(const TreeFuture& future, Dispatcher* dispatcher, std::function<void()> callback) {
  if (future.done()) return callback();
  if (dispatcher != nullptr) return future.on_done(dispatcher->defer(std::move(callback)));
  future.on_done([callback = std::move(callback)] { Dispatcher::run_callback(callback, nullptr); });
}

void resume_when_done(const TreeFuture& future, Dispatcher* dispatcher,
                      std::coroutine_handle<> waiter, Coroutines* owner) {
  // One that awaits a coroutine ends after it, since that may refer to its locals.
  if (dispatcher == nullptr) return when_done(future, nullptr, waiter);
  when_done(future, dispatcher,
            (owner != nullptr ? *owner : dispatcher->coroutines()).suspend(waiter));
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
    : thread_(std::make_unique<ThreadState>()), promise_(std::make_shared<CoroutinePromise>()) {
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
