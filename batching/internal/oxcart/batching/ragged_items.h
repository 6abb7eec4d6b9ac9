#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/batching/collation.h"
#include "oxcart/batching/extents.h"
#include "oxcart/tree/tree.h"

// What padding rules mean for one item of a batch.

namespace oxcart {

/// The dims of a row of `leaf` that may differ, if it is padded. A row is the leaf itself when it
/// is stacked, and lacks the joined dim otherwise. Throws `BatchError`, without a path.
std::optional<Shape> ragged_dims(const Leaf& leaf, const LeafRule& rule, Join join);

/// Needs an item that `count_rows` has accepted. Throws `BatchError` if it cannot be padded.
Extents measure(const Tree& item, Join join, std::span<const LeafRule> rules);

/// `item` with a tensor in place of each list of numbers that `pads` covers. Nothing if it has
/// none. Throws `BatchError` if no dtype holds one exactly.
std::optional<Tree> with_lists_as_tensors(const Tree& item, std::span<const LeafRule> rules,
                                          const PadRules& pads);

}  // namespace oxcart
