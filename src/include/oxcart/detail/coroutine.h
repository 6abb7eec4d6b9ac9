#pragma once

#include <coroutine>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "oxcart/detail/tree_future.h"
#include "oxcart/tree/convert.h"

namespace oxcart {

class Coroutines;
class Dispatcher;

namespace detail {

/// A `void` takes any result.
template <typename T>
T result_as(Tree tree) {  // NOLINT(performance-unnecessary-value-param): a Tree is moved on.
  if constexpr (std::same_as<T, Tree>) {
    return tree;
  } else if constexpr (!std::is_void_v<T>) {
    return detail::read<T>(Subtree(tree, "result"));
  }
}

/// Runs `callback` now if `future` is done, and otherwise through `dispatcher`. A coroutine's
/// future has none, and its callbacks run where the coroutine ends.
void when_done(const TreeFuture& future, Dispatcher* dispatcher, std::function<void()> callback);
/// Likewise resumes `waiter`, or sooner if `owner`, or else the dispatcher's peer, is destroyed.
void resume_when_done(const TreeFuture& future, Dispatcher* dispatcher,
                      std::coroutine_handle<> waiter, Coroutines* owner);

/// What `co_await` would use for `awaitable`.
template <typename Awaitable>
decltype(auto) awaiter_of(Awaitable&& awaitable) {
  if constexpr (requires { std::forward<Awaitable>(awaitable).operator co_await(); }) {
    return std::forward<Awaitable>(awaitable).operator co_await();
  } else if constexpr (requires { operator co_await(std::forward<Awaitable>(awaitable)); }) {
    return operator co_await(std::forward<Awaitable>(awaitable));
  } else {
    return static_cast<std::remove_reference_t<Awaitable>&>(awaitable);
  }
}

/// A coroutine starts at once, and its future ends when its locals have been destroyed. It keeps
/// its own torch modes, whatever it awaits. One that a handler starts belongs to the handler's
/// peer.
class CoroutineBase {
  template <typename Awaiter>
  struct Awaiting {
    bool await_ready() { return awaiter.await_ready(); }

    template <typename Promise>
    auto await_suspend(std::coroutine_handle<Promise> waiter) {
      const std::shared_ptr<void> running = coroutine.leave_thread();
      try {
        return awaiter.await_suspend(waiter);
      } catch (...) {
        coroutine.enter_thread();
        throw;
      }
    }

    decltype(auto) await_resume() {
      coroutine.enter_thread();
      return awaiter.await_resume();
    }

    CoroutineBase& coroutine;
    Awaiter awaiter;
  };

 public:
  CoroutineBase();
  CoroutineBase(const CoroutineBase&) = delete;
  CoroutineBase& operator=(const CoroutineBase&) = delete;
  ~CoroutineBase();

  static std::suspend_never initial_suspend() { return {}; }
  static std::suspend_never final_suspend() noexcept { return {}; }
  void unhandled_exception() { thrown_ = std::current_exception(); }

  template <typename Awaitable>
  auto await_transform(Awaitable&& awaitable) {
    using Awaiter = decltype(detail::awaiter_of(std::forward<Awaitable>(awaitable)));
    return Awaiting<Awaiter>{*this, detail::awaiter_of(std::forward<Awaitable>(awaitable))};
  }

  Coroutines* owner() const { return owner_.get(); }

 protected:
  TreeFuture future() const { return TreeFuture(promise_); }
  void keep(Tree result) { result_ = std::move(result); }

 private:
  struct ThreadState;

  /// Throws `kCancelled` if its peer has been destroyed.
  void enter_thread();
  /// Its peer's destructor still waits for as long as the result is kept.
  std::shared_ptr<void> leave_thread();

  std::shared_ptr<Coroutines> owner_;
  std::unique_ptr<ThreadState> thread_;
  std::shared_ptr<Promise> promise_;
  std::optional<Tree> result_;
  std::exception_ptr thrown_;
};

template <typename T>
struct Returning : CoroutineBase {
  void return_value(const T& value) { keep(to_tree(value)); }
};

template <>
struct Returning<void> : CoroutineBase {
  void return_void() { keep(to_tree(std::nullopt)); }
};

}  // namespace detail
}  // namespace oxcart
