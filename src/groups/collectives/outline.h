#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "oxcart/group.h"
#include "oxcart/tree/tree.h"

// An outline is what members compare before they reduce: their tree, with each array replaced by a
// text that describes it. Plain numbers stay, and are reduced on the spot.

namespace oxcart {

std::string_view name_of(ReduceOp op);
/// Nothing unless it is a bool, an integer or a float.
std::optional<double> as_real(const Value& value);

/// Throws `BatchError` for a leaf that cannot be reduced.
Tree outline_of(const Tree& tree, ReduceOp op);

/// The first outline, with the numbers of all reduced. Throws `BatchError`, which says where two
/// of them differ and names their members.
Tree merge_outlines(std::span<const Tree> outlines, std::span<const std::string> names,
                    ReduceOp op);

}  // namespace oxcart
