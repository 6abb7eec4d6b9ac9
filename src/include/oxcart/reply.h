#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "oxcart/detail/call.h"

namespace oxcart {

/// A handler that has this as its first parameter answers through it, at any time and from any
/// thread. Copies refer to the same call, and the first answer counts. If the last copy goes
/// without one, the call fails.
template <typename T = void>
class Reply {
 public:
  explicit Reply(std::shared_ptr<detail::Answer> answer) : answer_(std::move(answer)) {}

  /// A result that cannot be sent fails the call.
  void operator()(const std::conditional_t<std::is_void_v<T>, std::nullopt_t, T>& result) const {
    try {
      detail::send(*answer_, to_tree(result));
    } catch (...) {
      fail(std::current_exception());
    }
  }
  void operator()() const
    requires std::is_void_v<T>
  {
    (*this)(std::nullopt);
  }

  /// As if the handler had thrown it.
  void fail(const std::exception_ptr& thrown) const { detail::send(*answer_, thrown); }
  void fail(const std::exception& exception) const { detail::send(*answer_, exception); }

  /// False when no caller is waiting any more.
  bool wanted() const { return detail::is_wanted(*answer_); }
  const Context& context() const { return detail::context_of(*answer_); }

 private:
  std::shared_ptr<detail::Answer> answer_;
};

}  // namespace oxcart
