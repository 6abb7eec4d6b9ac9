#pragma once

#include <concepts>
#include <coroutine>
#include <memory>
#include <utility>

#include "oxcart/detail/coroutine.h"
#include "oxcart/rpc/error.h"

namespace oxcart {

using rpc::Error;
using rpc::ErrorKind;

/// A call in flight, the work of a group, or a coroutine that has it as its return type. Copies
/// refer to the same one, and any thread may use them. It also has `done`, `cancel` and
/// `cancelled`.
template <typename T = Tree>
class Future : public TreeFuture {
 public:
  Future(TreeFuture future, std::shared_ptr<Dispatcher> dispatcher)
      : TreeFuture(std::move(future)), dispatcher_(std::move(dispatcher)) {}

  /// Returns `done()`. Throws if only the calling thread could end it.
  bool wait(Deadline until = {}) const { return TreeFuture::wait(until.time, until.interrupt); }

  /// Waits, and can be read any number of times, which may give tensors that share memory. Throws
  /// the call's `Error`, an `EncodeError` if the result is no `T`, or a `kTimeout` if `until`
  /// passes, after which the call goes on.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it is the typed form.
  T result(Deadline until = {}) const { return detail::result_as<T>(TreeFuture::result(until)); }

  /// Runs `callback(future)` here and now if it is done, and otherwise on the peer's executor or
  /// its thread for callbacks. What it throws there is logged. A coroutine's future belongs to no
  /// peer: its callbacks run where it ends, and what they throw is dropped.
  template <std::invocable<const Future&> Callback>
  void add_done_callback(Callback callback) const {
    detail::when_done(
        *this, dispatcher_.get(),
        [self = *this, held = std::make_shared<Callback>(std::move(callback))] { (*held)(self); });
  }

  // `co_await` gives the result, and resumes the coroutine where a callback would run.
  bool await_ready() const { return done(); }
  template <typename Promise>
  void await_suspend(std::coroutine_handle<Promise> waiter) const {
    Coroutines* owner = nullptr;
    if constexpr (std::derived_from<Promise, detail::CoroutineBase>) {
      owner = waiter.promise().owner();
    }
    const Future copy = *this;  // Resuming may destroy this one.
    detail::resume_when_done(copy, copy.dispatcher_.get(), waiter, owner);
  }
  T await_resume() const { return result(); }

  struct Coroutine : detail::Returning<T> {
    Future get_return_object() const { return {this->future(), nullptr}; }
  };
  using promise_type = Coroutine;

 private:
  std::shared_ptr<Dispatcher> dispatcher_;  // Null for a coroutine's future.
};

}  // namespace oxcart
