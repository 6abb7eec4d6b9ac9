#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

namespace oxcart {

template <typename Signature>
class FunctionRef;

/// Refers to a function object that outlives it, as C++26's `std::function_ref` does.
template <typename Result, typename... Parameters>
class FunctionRef<Result(Parameters...)> {
 public:
  FunctionRef(std::nullptr_t = nullptr) {}

  template <typename Function>
    requires(!std::same_as<Function, FunctionRef> &&
             std::is_invocable_r_v<Result, const Function&, Parameters...>)
  FunctionRef(const Function& function)
      : function_(std::addressof(function)), call_([](const void* held, Parameters... arguments) {
          return static_cast<Result>(
              (*static_cast<const Function*>(held))(std::forward<Parameters>(arguments)...));
        }) {}

  explicit operator bool() const { return call_ != nullptr; }
  Result operator()(Parameters... arguments) const {
    return call_(function_, std::forward<Parameters>(arguments)...);
  }

 private:
  const void* function_ = nullptr;
  Result (*call_)(const void*, Parameters...) = nullptr;
};

}  // namespace oxcart
