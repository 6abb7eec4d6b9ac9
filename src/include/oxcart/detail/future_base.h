#pragma once

#include <coroutine>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/batching/convert.h"
#include "oxcart/deadline.h"
#include "oxcart/detail/tree_future.h"

namespace oxcart {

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

/// What the futures of all types share.
class FutureBase {
 public:
  /// A coroutine's future has no dispatcher, and its callbacks run where the coroutine ends.
  FutureBase(TreeFuture future, std::shared_ptr<Dispatcher> dispatcher)
      : future_(std::move(future)), dispatcher_(std::move(dispatcher)) {}

  bool done() const { return future_.done(); }
  /// Returns `done()`. Throws if only the calling thread could end it.
  bool wait(Deadline until = {}) const;
  /// False if it has ended. The work of a group or a coroutine cannot be cancelled.
  bool cancel() const { return future_.cancel(); }
  bool cancelled() const { return future_.cancelled(); }

 protected:
  Tree tree(Deadline until) const;
  void when_done(std::function<void()> callback) const;

 private:
  friend class Call;

  TreeFuture future_;
  std::shared_ptr<Dispatcher> dispatcher_;
};

/// A coroutine starts at once, and its future ends when its locals have been destroyed.
class CoroutineBase {
 public:
  CoroutineBase();
  CoroutineBase(const CoroutineBase&) = delete;
  CoroutineBase& operator=(const CoroutineBase&) = delete;
  ~CoroutineBase();

  static std::suspend_never initial_suspend() { return {}; }
  static std::suspend_never final_suspend() noexcept { return {}; }
  void unhandled_exception() { thrown_ = std::current_exception(); }

 protected:
  TreeFuture future() const { return TreeFuture(promise_); }
  void keep(Tree result) { result_ = std::move(result); }

 private:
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
