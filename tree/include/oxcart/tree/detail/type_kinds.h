#pragma once

#include <array>
#include <concepts>
#include <optional>
#include <ranges>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>

#include "oxcart/tree/containers.h"

// Sorts C++ types by what they are in a tree.

namespace oxcart::detail {

template <typename T, template <typename...> class Template>
inline constexpr bool kIsA = false;
template <template <typename...> class Template, typename... Parameters>
inline constexpr bool kIsA<Template<Parameters...>, Template> = true;

template <typename T, typename... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

template <typename T>
concept HasRegistration = requires(const T& value) { Registered<T>::flatten(value); };

template <typename T>
concept HasFields = requires(T& value) { value.oxcart_fields(); };

template <typename T>
concept MapLike = std::ranges::sized_range<T> && requires { typename T::mapped_type; };

/// `std::filesystem::path`, whose header is slow to compile.
template <typename T>
concept PathLike = requires(const T& path) { path.generic_string(); };

template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <typename T>
inline constexpr bool kCanTravel = false;  // For the assertion that no kind has matched.

/// Splits the text of `OXCART_FIELDS`'s arguments.
template <HasFields T>
constexpr auto field_names() {
  std::array<std::string_view, std::tuple_size_v<decltype(std::declval<T&>().oxcart_fields())>>
      names;
  std::string_view rest = T::oxcart_field_names();
  for (std::string_view& name : names) {
    rest.remove_prefix(rest.find_first_not_of(", "));
    name = rest.substr(0, rest.find_first_of(", "));
    rest.remove_prefix(name.size());
  }
  return names;
}

}  // namespace oxcart::detail
