#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "oxcart/batching/raggedness.h"

// How items become a batch.

namespace oxcart {

enum class JoinMode : std::uint8_t { kStack, kCat };

/// What becomes of a plain leaf.
enum class ValueMode : std::uint8_t {
  kMatch,  ///< It must be equal in all items, and stays as it is.
  kEach,   ///< It becomes an Each.
  kStack,  ///< A number becomes a tensor with an entry per row. What is no number must match.
  kSame,   ///< Like `kMatch`, where the user has no choice of mode.
};

struct ValueRules {
  ValueMode fallback = ValueMode::kMatch;
  /// A path covers everything below it, and the longest one wins.
  std::map<std::string, ValueMode> by_path{};
};

/// By path, like `ValueRules`. Arrays below a path that lack its dims are not padded.
using PadRules = std::map<std::string, Pad>;

}  // namespace oxcart
