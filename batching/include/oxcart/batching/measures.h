#pragma once

#include <cstdint>

namespace oxcart {

/// Why a batch took no more rows.
enum class CloseReason : std::uint8_t { kFull, kMaxWait, kIdle, kDrain, kMaxCost };

/// The positions of a batch's padded leaves, along their ragged dims.
struct Positions {
  std::uint64_t real = 0;
  std::uint64_t all = 0;
};

}  // namespace oxcart
