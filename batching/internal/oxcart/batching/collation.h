#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/batching/rules.h"
#include "oxcart/tree/tree.h"

// Applies the rules by which items become a batch.

namespace oxcart {

struct Join {
  JoinMode mode = JoinMode::kStack;
  std::int64_t dim = 0;
};

struct LeafRule {
  ValueMode values = ValueMode::kMatch;
  const Pad* pad = nullptr;
  bool is_named = false;  ///< The pad's path is this leaf's own.
};

/// A rule for each leaf of `structure`. They point into `pads`.
std::vector<LeafRule> resolve_rules(const Structure& structure, const ValueRules& values,
                                    const PadRules& pads);

/// The dtype that a number is stacked as, which is that of torch's `default_collate`: 64 bits for a
/// plain number, and its own for a NumPy scalar. Nothing for what is no number.
std::optional<ElementType> number_type(const Value& value);
std::optional<ElementType> number_type(const Leaf& leaf);

/// Whether `leaf` gives each of its item's rows one entry of a tensor, whichever dim is joined.
inline bool is_stacked_number(const Leaf& leaf, const LeafRule& rule) {
  return rule.values == ValueMode::kStack && number_type(leaf);
}

/// Whether items that differ in this value cannot share a batch.
inline bool must_match(const Value& value, ValueMode mode) {
  return mode == ValueMode::kMatch || (mode == ValueMode::kStack && !number_type(value));
}

/// The dim of `leaf` that is joined, counted in the batch. Nothing for a leaf that takes no part.
/// Throws `BatchError`, without a path, for a leaf that cannot be joined so.
std::optional<std::int64_t> joined_dim(const Leaf& leaf, Join join);

/// The rows that `item` brings. Throws `BatchError` if it cannot be batched at all. With no
/// `rules`, NumPy's scalars count as arrays.
std::int64_t count_rows(const Tree& item, Join join, std::span<const LeafRule> rules = {});

/// Throws `BatchError` if the `rows` of `item` are out of all proportion to its data. An array with
/// no elements can claim any number, and making their batches would never end.
void check_spread(const Tree& item, std::int64_t rows, std::int64_t batch_size);

/// Items share a batch when their fingerprints are equal.
struct Fingerprint {
  std::uint64_t form;   ///< Of structure, dtypes and shapes.
  std::uint64_t whole;  ///< Of those and the plain values that must match.
};

/// Needs an item that `count_rows` and `measure` have accepted.
Fingerprint fingerprint(const Tree& item, Join join, std::span<const LeafRule> rules);

}  // namespace oxcart
