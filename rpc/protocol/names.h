#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace oxcart::rpc {

/// Throws `std::invalid_argument` unless `name` can name a peer.
void check_peer_name(std::string_view name);

bool is_glob(std::string_view pattern);
/// Throws `std::invalid_argument` unless `pattern` is a peer's name or a glob.
void check_pattern(std::string_view pattern);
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
