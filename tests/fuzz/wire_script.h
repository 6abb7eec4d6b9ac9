#pragma once

#include <cstdint>
#include <string_view>

// An input of the wire target: a byte of options, then steps. Each step is an action, its arguments
// and the separator.

namespace oxcart::fuzz {

inline constexpr std::string_view kSeparator = "\xf5\xf6";
inline constexpr std::uint64_t kOwnInstance = 5;

enum Action : std::uint8_t {
  kBytes,
  kFiller,
  kHandshake,
  kLink,
  kCut,
  kCall,
  kCancel,
  kAnswer,
  kTick,
  kRoom,
  kClose,
  kActions,
};

}  // namespace oxcart::fuzz
