#pragma once

#include <algorithm>
#include <complex>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "oxcart/tree/detail/converter.h"
#include "oxcart/tree/detail/type_kinds.h"
#include "oxcart/tree/tree.h"

namespace oxcart::detail {

Value unsigned_value(std::uint64_t number);
void write_tree(TreeBuilder& out, const Tree& tree);
/// Throws `EncodeError` unless the tree is a plain value, or tuples of them.
std::string key_literal(const Tree& key);

template <typename T>
void write(TreeBuilder& out, const T& value);

template <typename T>
Tree tree_of(const T& value) {
  if constexpr (std::same_as<T, Tree>) {
    return value;
  } else {
    TreeBuilder out;
    detail::write(out, value);
    return std::move(out).finish();
  }
}

template <HasFields T>
void write_fields(TreeBuilder& out, const T& record) {
  static constexpr auto kNames = field_names<T>();
  out.open(NodeKind::kDict, kNames.size());
  auto name = kNames.begin();
  std::apply(
      [&](const auto&... field) { ((out.text_key(*name++), detail::write(out, field)), ...); },
      record.oxcart_fields());
}

template <MapLike T>
void write_map(TreeBuilder& out, const T& map) {
  out.open(NodeKind::kDict, map.size());
  for (const auto& [key, item] : map) {
    if constexpr (std::same_as<typename T::key_type, std::string>) {
      out.text_key(key);
    } else {
      out.key(key_literal(detail::tree_of(key)));
    }
    detail::write(out, item);
  }
}

template <typename T>
void write(TreeBuilder& out, const T& value) {
  if constexpr (HasRegistration<T>) {
    detail::write(out, Registered<T>::flatten(value));
  } else if constexpr (HasConverter<T>) {
    Converter<T>::write(out, value);
  } else if constexpr (HasFields<T>) {
    detail::write_fields(out, value);
  } else if constexpr (OneOf<T, std::monostate, std::nullopt_t, std::nullptr_t>) {
    out.leaf(Value());
  } else if constexpr (OneOf<T, bool, Bytes, Failure>) {
    out.leaf(Value(value));
  } else if constexpr (PathLike<T>) {
    out.leaf(Value(TypedValue{"pathlib:Path", string_literal(value.generic_string())}));
  } else if constexpr (std::is_enum_v<T>) {
    detail::write(out, static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (std::signed_integral<T>) {
    out.leaf(Value(std::int64_t{value}));
  } else if constexpr (std::unsigned_integral<T>) {
    out.leaf(unsigned_value(value));
  } else if constexpr (std::floating_point<T>) {
    out.leaf(Value(static_cast<double>(value)));
  } else if constexpr (kIsA<T, std::complex>) {
    out.leaf(Value(std::complex<double>(value)));
  } else if constexpr (OneOf<T, const char*, char*>) {
    out.leaf(value == nullptr ? Value() : Value(std::string(value)));
  } else if constexpr (std::is_array_v<T> && std::same_as<std::remove_extent_t<T>, char>) {
    out.leaf(Value(std::string(std::begin(value), std::ranges::find(value, '\0'))));
  } else if constexpr (std::convertible_to<const T&, std::string_view>) {
    out.leaf(Value(std::string(std::string_view(value))));
  } else if constexpr (std::same_as<T, Tree>) {
    write_tree(out, value);
  } else if constexpr (kIsA<T, std::optional>) {
    value ? detail::write(out, *value) : out.leaf(Value());
  } else if constexpr (kIsA<T, Same>) {
    out.open(NodeKind::kCustomList, 1, kSameTypeName);
    detail::write(out, value.value);
  } else if constexpr (kIsA<T, std::variant>) {
    std::visit([&out](const auto& held) { detail::write(out, held); }, value);
  } else if constexpr (MapLike<T>) {
    detail::write_map(out, value);
  } else if constexpr (std::ranges::forward_range<const T>) {
    static_assert(!std::same_as<std::ranges::range_value_t<const T>, T>,
                  "a range of itself cannot travel: give it an oxcart::Registered");
    out.open(kIsA<T, Each> ? NodeKind::kEach : NodeKind::kList, std::ranges::distance(value));
    for (const auto& item : value) detail::write(out, item);
  } else if constexpr (TupleLike<T>) {
    out.open(NodeKind::kTuple, std::tuple_size_v<T>);
    std::apply([&out](const auto&... item) { (detail::write(out, item), ...); }, value);
  } else {
    static_assert(kCanTravel<T>,
                  "this type cannot travel: give it OXCART_FIELDS, or an oxcart::Registered");
  }
}

}  // namespace oxcart::detail
