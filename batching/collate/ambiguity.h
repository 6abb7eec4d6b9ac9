#pragma once

#include <cstdint>
#include <string_view>

#include "oxcart/batching/splitter.h"
#include "oxcart/tree/tree.h"

// Finds the parts of a batch's result that may hold an answer for each call. Taking such a part for
// common to all would give each caller the others' answers.

namespace oxcart {

inline constexpr std::string_view kUseEachOrSame =
    "Return an oxcart.Each to give each call one item, or an oxcart.Same to give all of it to "
    "every caller";

/// Throws `BatchError`, without a path, if `node` is such a part. It is in no Each or Same.
/// `records` may be null.
void check_unambiguous(const Tree& result, std::size_t node, std::int64_t rows, std::size_t calls,
                       IsFromCall is_from_call, KnownRecords* records);

}  // namespace oxcart
