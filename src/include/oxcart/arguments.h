#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "oxcart/tree/convert.h"

namespace oxcart {
namespace detail {

template <typename T>
struct Keyword {
  std::string_view name;
  const T& value;
};

template <typename... Arguments>
Tree arguments_of(const Arguments&... arguments) {
  TreeBuilder out;
  out.open(NodeKind::kArguments, sizeof...(arguments));
  std::int64_t position = 0;
  [[maybe_unused]] const auto by_position = [&]<typename T>(const T& argument) {
    if constexpr (!kIsA<T, Keyword>) {
      out.key(int_literal(position++));
      detail::write(out, argument);
    }
  };
  [[maybe_unused]] const auto by_name = [&]<typename T>(const T& argument) {
    if constexpr (kIsA<T, Keyword>) {
      out.key(string_literal(argument.name));
      detail::write(out, argument.value);
    }
  };
  (by_position(arguments), ...);
  (by_name(arguments), ...);
  return std::move(out).finish();
}

}  // namespace detail

/// Passes an argument by name. It refers to `value`, so write it within the call.
template <typename T>
detail::Keyword<T> keyword(std::string_view name, const T& value) {
  return {name, value};
}

}  // namespace oxcart
