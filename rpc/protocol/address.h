#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace oxcart::rpc {

/// An address as users write it: `host:port`, `[v6]:port`, `tcp://…` or `unix://path`.
struct Address {
  static constexpr std::size_t kMaxPathBytes = 107;

  // Both throw `std::invalid_argument`.
  static Address parse(std::string_view text);
  /// A port that is 0 or left out is that of `bound`.
  static Address parse_advertised(std::string_view text, const Address& bound);

  bool operator==(const Address&) const = default;
  bool is_unix() const { return !path.empty(); }
  bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
  /// Whether it means something else on each host.
  bool is_host_local() const;
  std::string to_string() const;

  std::string path;
  std::string host;
  std::uint16_t port = 0;
};

}  // namespace oxcart::rpc
