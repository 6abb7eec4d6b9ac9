#pragma once

#include <cstdint>

namespace oxcart {

/// What is true of a member, as bits of the wire format. An epoch has those that all its members
/// have. A member of the first release has none.
using GroupFeatures = std::uint64_t;

/// It can be dismissed, reports shares, attaches trees to sums, and reduces as `Buckets::widen`
/// says.
inline constexpr GroupFeatures kExtendedGroup = 1;
inline constexpr GroupFeatures kInsecureGroup = 2;
inline constexpr GroupFeatures kGroupOnOneHost =
    4;  ///< The coordinator adds this one, from its link.

}  // namespace oxcart
