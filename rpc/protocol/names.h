#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "oxcart/rpc/names.h"

namespace oxcart::rpc {

bool is_glob(std::string_view pattern);
/// `*`, `?` and `[…]` work as in a shell.
bool matches(const std::string& pattern, const std::string& name);

/// Text from elsewhere, made safe for a message: control characters are escaped.
std::string printable(std::string_view text);

struct NameHash {
  using is_transparent = void;
  std::size_t operator()(std::string_view name) const {
    return std::hash<std::string_view>{}(name);
  }
};

/// A map that is searched by `string_view`, without an allocation.
template <typename T>
using NameMap = std::unordered_map<std::string, T, NameHash, std::equal_to<>>;

template <typename T>
typename NameMap<T>::value_type& find_or_add(NameMap<T>& map, std::string_view name) {
  const auto found = map.find(name);
  return found != map.end() ? *found : *map.try_emplace(std::string(name)).first;
}

/// An idle function's entry is kept for its next call, unless names are being made up as they go.
inline constexpr std::size_t kIdleFunctionsKept = 64;

}  // namespace oxcart::rpc
