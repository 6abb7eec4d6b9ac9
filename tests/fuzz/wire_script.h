#pragma once

#include <cstdint>

#include "protocol/handshake.h"

// An input of the wire target: a byte of options, then steps. Each step is an action, its arguments
// and `kEndOfStep`.

namespace oxcart::fuzz {

inline constexpr std::uint64_t kOwnInstance = 5;
inline constexpr std::uint32_t kAllFeatures =
    rpc::kFeatureSharedMemory | rpc::kFeatureGrants | rpc::kFeatureStreams;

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
  kItem,
  kRead,
  kClose,
  kActions,
};

}  // namespace oxcart::fuzz
