#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/batching/detail/array.h"

// The sizes of ragged batches, for a policy that sees no data.

namespace oxcart {

/// What a row is padded to: for each padded leaf, its size on each ragged dim.
class Extents {
 public:
  bool empty() const { return leaves_.empty(); }
  void add_leaf(Shape sizes) { leaves_.push_back(std::move(sizes)); }
  /// Grows to hold a row of `other` too.
  void widen(const Extents& other);
  /// Of the leaf that has the most. It saturates rather than overflow.
  std::int64_t positions() const;

 private:
  std::vector<Shape> leaves_;
};

/// How large a batch may be.
struct BatchLimits {
  /// `rows` with the fillers.
  std::int64_t rounded_up(std::int64_t rows) const;
  /// The most real rows that a batch padded to `extents` may have, which can be none.
  std::int64_t rows_allowed(const Extents& extents) const;

  std::int64_t max_size = 1;
  /// Caps the rows, fillers included, times the positions of a row.
  std::optional<std::int64_t> max_cost{};
  /// Filler rows round a batch up to one of these.
  std::vector<std::int64_t> sizes{};
};

struct Candidate {
  std::int64_t rows;
  const Extents* extents;
  bool may_split;
};

struct LengthGroup {
  std::vector<std::size_t> members;  ///< In the order taken. Only the last may be cut short.
  std::int64_t rows_allowed;
};

/// Picks a batch of similar lengths. It always holds the first candidate, so that none starves.
LengthGroup group_by_length(std::span<const Candidate> candidates, const BatchLimits& limits);

}  // namespace oxcart
