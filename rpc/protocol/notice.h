#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/address.h"

namespace oxcart::rpc {

/// What neighbours tell each other, so that peers can be found by name.
struct Notice {
  /// The values are part of the wire format.
  enum class Kind : std::uint8_t {
    kListening = 1,  ///< The sender is reached at these addresses.
    kSeek = 2,       ///< It wants to hear of peers that match this name or glob.
    kUnseek = 3,
    kFound = 4,     ///< This peer matches a seek, and is reached at these addresses.
    kSought = 5,    ///< This peer seeks the receiver, and cannot dial it. It asks to be dialled.
    kGone = 6,      ///< The sender has lost this peer.
    kDraining = 7,  ///< The sender is about to close, and refuses new calls.
  };
  static constexpr std::size_t kMaxAddresses = 16;

  std::string encode() const;
  /// Throws `ProtocolError`. The kind may be one that a later release has added.
  static Notice decode(std::string_view body);
  bool operator==(const Notice&) const = default;

  Kind kind = Kind::kListening;
  std::string name{};
  std::vector<Address> addresses{};
};

}  // namespace oxcart::rpc
