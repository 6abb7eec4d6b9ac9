#pragma once

#include <coroutine>
#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/tree/convert.h"

namespace oxcart {

/// The return type of a handler that streams: each `co_yield` sends an item. It cannot `co_await`.
/// If its reader leaves, it is destroyed where it stands, and its locals with it.
template <typename T>
class Generator {
 public:
  struct Coroutine {
    Generator get_return_object() { return Generator(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    std::suspend_always yield_value(const T& value) {
      item = to_tree(value);
      return {};
    }
    void return_void() {}
    void unhandled_exception() { thrown = std::current_exception(); }
    void await_transform() = delete;

    std::optional<Tree> item;
    std::exception_ptr thrown;
  };
  using promise_type = Coroutine;

  Generator(Generator&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Generator& operator=(Generator&&) = delete;
  ~Generator() {
    if (handle_) handle_.destroy();
  }

  /// Runs it to its next item. Returns nothing at its end, and throws what it throws.
  std::optional<Tree> next() {
    if (!handle_.done()) handle_.resume();
    if (handle_.promise().thrown) std::rethrow_exception(handle_.promise().thrown);
    return std::exchange(handle_.promise().item, std::nullopt);
  }

 private:
  using Handle = std::coroutine_handle<Coroutine>;

  explicit Generator(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace oxcart
