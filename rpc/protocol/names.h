#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace oxcart::rpc {

/// Throws `std::invalid_argument` unless `name` can name a peer.
void check_peer_name(std::string_view name);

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

}  // namespace oxcart::rpc
