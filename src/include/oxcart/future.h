#pragma once

#include <concepts>
#include <coroutine>
#include <memory>
#include <utility>

#include "oxcart/detail/future_base.h"
#include "oxcart/rpc/error.h"

namespace oxcart {

using rpc::Error;
using rpc::ErrorKind;

/// A call in flight, the work of a group, or a coroutine that has it as its return type. Copies
/// refer to the same one, and any thread may use them. It also has `done`, `wait`, `cancel` and
/// `cancelled`.
template <typename T = Tree>
class Future : public detail::FutureBase {
 public:
  using FutureBase::FutureBase;

  /// Waits, and can be read any number of times, which may give tensors that share memory. Throws
  /// the call's `Error`, an `EncodeError` if the result is no `T`, or a `kTimeout` if `until`
  /// passes, after which the call goes on.
  T result(Deadline until = {}) const { return detail::result_as<T>(tree(until)); }

  /// Runs `callback(future)` here and now if it is done, and otherwise on the peer's executor or
  /// its thread for callbacks. What it throws there is logged. A coroutine's future belongs to no
  /// peer: its callbacks run where it ends, and what they throw is dropped.
  template <std::invocable<const Future&> Callback>
  void add_done_callback(Callback callback) const {
    when_done(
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
    Future(*this).resume_when_done(waiter, owner);  // A copy, since resuming may destroy this one.
  }
  T await_resume() const { return result(); }

  struct Coroutine : detail::Returning<T> {
    Future get_return_object() const { return {this->future(), nullptr}; }
  };
  using promise_type = Coroutine;
};

}  // namespace oxcart
