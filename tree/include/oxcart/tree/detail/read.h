#pragma once

#include <array>
#include <complex>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/tree/detail/converter.h"
#include "oxcart/tree/detail/subtree.h"
#include "oxcart/tree/detail/type_kinds.h"

namespace oxcart::detail {

template <typename T>
T read(const Subtree& in);

/// Calls `visit` with a compile-time constant that equals `index`.
template <std::size_t Count, typename Visit>
void with_constant(std::size_t index, const Visit& visit) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    ((I == index ? visit(std::integral_constant<std::size_t, I>()) : void()), ...);
  }(std::make_index_sequence<Count>());
}

template <HasFields T>
T read_fields(const Subtree& in) {
  static constexpr auto kNames = field_names<T>();
  T record{};
  const auto fields = record.oxcart_fields();
  std::array<bool, kNames.size()> is_given{};
  in.for_each_entry([&](const Subtree& entry) {
    with_constant<kNames.size()>(entry.field_index(kNames), [&](auto i) {
      std::get<i>(fields) = detail::read<std::remove_cvref_t<decltype(std::get<i>(fields))>>(entry);
      is_given[i] = true;
    });
  });
  std::size_t i = 0;
  const auto check = [&]<typename Field>(const Field&) {
    if (!is_given[i] && !kIsA<Field, std::optional>) in.refuse_missing(kNames[i]);
    ++i;
  };
  std::apply([&](const auto&... field) { (check(field), ...); }, fields);
  return record;
}

template <MapLike T>
T read_map(const Subtree& in) {
  T map;
  in.for_each_entry([&](const Subtree& entry) {
    entry.with_key([&](const Subtree& key) {
      map.emplace(detail::read<typename T::key_type>(key),
                  detail::read<typename T::mapped_type>(entry));
    });
  });
  return map;
}

template <typename T, std::size_t... I>
T read_tuple(const Subtree& in, std::index_sequence<I...> /*indices*/) {
  in.expect_items(sizeof...(I));
  std::tuple<std::optional<std::tuple_element_t<I, T>>...> items;
  std::size_t position = 0;
  in.for_each_item([&](const Subtree& item) {
    with_constant<sizeof...(I)>(position++, [&](auto i) {
      std::get<i>(items).emplace(detail::read<std::tuple_element_t<i, T>>(item));
    });
  });
  return T{std::move(*std::get<I>(items))...};
}

template <typename T>
T read_range(const Subtree& in) {
  using Item = std::ranges::range_value_t<T>;
  T items{};
  if constexpr (TupleLike<T>) {
    in.expect_items(items.size());
    auto next = items.begin();
    in.for_each_item([&](const Subtree& item) { *next++ = detail::read<Item>(item); });
  } else {
    in.for_each_item(
        [&](const Subtree& item) { items.insert(items.end(), detail::read<Item>(item)); });
  }
  return items;
}

/// The first alternative that suits.
template <typename T, std::size_t I = 0>
T read_variant(const Subtree& in) {
  if constexpr (I == std::variant_size_v<T>) {
    in.refuse("one of its variant's alternatives");
  } else {
    try {
      return T(std::in_place_index<I>, detail::read<std::variant_alternative_t<I, T>>(in));
    } catch (const EncodeError&) {
      return detail::read_variant<T, I + 1>(in);
    }
  }
}

template <typename T>
T read(const Subtree& in) {
  if constexpr (HasRegistration<T>) {
    using Flat = std::remove_cvref_t<decltype(Registered<T>::flatten(std::declval<const T&>()))>;
    return Registered<T>::unflatten(detail::read<Flat>(in));
  } else if constexpr (HasConverter<T>) {
    return Converter<T>::read(in);
  } else if constexpr (HasFields<T>) {
    return detail::read_fields<T>(in);
  } else if constexpr (std::same_as<T, std::monostate>) {
    if (!in.is_none()) in.refuse("None");
    return {};
  } else if constexpr (std::same_as<T, bool>) {
    return in.to_bool();
  } else if constexpr (PathLike<T>) {
    return T(in.to_text("a path"));
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(detail::read<std::underlying_type_t<T>>(in));
  } else if constexpr (std::signed_integral<T>) {
    return static_cast<T>(
        in.to_signed(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else if constexpr (std::unsigned_integral<T>) {
    return static_cast<T>(in.to_unsigned(std::numeric_limits<T>::max()));
  } else if constexpr (std::floating_point<T>) {
    return static_cast<T>(in.to_double(std::numeric_limits<T>::max()));
  } else if constexpr (kIsA<T, std::complex>) {
    return T(in.to_complex(std::numeric_limits<typename T::value_type>::max()));
  } else if constexpr (std::same_as<T, std::string>) {
    return in.to_text("a str");
  } else if constexpr (std::same_as<T, Bytes>) {
    return {in.to_text("bytes")};
  } else if constexpr (std::same_as<T, Tree>) {
    return in.to_tree();
  } else if constexpr (kIsA<T, std::optional>) {
    return in.is_none() ? T() : T(detail::read<typename T::value_type>(in));
  } else if constexpr (kIsA<T, Same>) {
    std::optional<T> same;
    in.with_content(
        [&](const Subtree& content) { same = T{detail::read<decltype(T::value)>(content)}; });
    return std::move(*same);
  } else if constexpr (kIsA<T, std::variant>) {
    return detail::read_variant<T>(in);
  } else if constexpr (MapLike<T>) {
    return detail::read_map<T>(in);
  } else if constexpr (std::ranges::range<T>) {
    static_assert(!std::ranges::view<T>, "a view owns nothing: use std::string or std::vector");
    return detail::read_range<T>(in);
  } else if constexpr (TupleLike<T>) {
    return detail::read_tuple<T>(in, std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    static_assert(kCanTravel<T>,
                  "this type cannot travel: give it OXCART_FIELDS, or an oxcart::Registered");
  }
}

}  // namespace oxcart::detail
