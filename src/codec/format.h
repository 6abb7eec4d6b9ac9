#pragma once

#include <cstddef>
#include <cstdint>

// docs/wire-format.md is the specification of how trees are encoded.

namespace oxcart {

/// An array of this size or more travels as a block of its own, and is not copied on arrival.
inline constexpr std::size_t kSmallestBlock = 16 << 10;

/// In place of torch's number for a dtype: a NumPy description and an item size follow.
inline constexpr std::uint8_t kNumpyOnlyDType = 255;

}  // namespace oxcart
