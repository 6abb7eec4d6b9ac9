#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/tree/array.h"

// The sizes of ragged batches, for a policy that sees no data.

namespace oxcart {

/// What a row is padded to: for each padded leaf, its size on each ragged dim.
class Extents {
 public:
  bool empty() const { return leaves_.empty(); }
  void add_leaf(Shape sizes, double position_bytes = 1) {
    leaves_.push_back({std::move(sizes), position_bytes});
  }
  /// Grows to hold a row of `other` too.
  void widen(const Extents& other);
  /// Of the leaf that has the most. It saturates rather than overflow.
  std::int64_t positions() const;
  /// Of all the leaves.
  double bytes() const;

 private:
  struct PaddedLeaf {
    Shape sizes;
    double position_bytes = 0;
  };

  std::vector<PaddedLeaf> leaves_;
};

/// The rows that a padded batch has so far.
class PaddedRows {
 public:
  std::int64_t count() const { return count_; }
  const Extents& extents() const { return extents_; }
  /// Whether padding makes them take many times the memory that they would apart.
  bool is_mostly_padding() const;
  void add(const Extents& row, std::int64_t count);

 private:
  Extents extents_;
  std::int64_t count_ = 0;
  double real_bytes_ = 0;
};

/// How large a batch may be.
struct BatchLimits {
  /// `rows` with the fillers.
  std::int64_t rounded_up(std::int64_t rows) const;
  /// The most real rows that a batch padded to `extents` may have, which can be none.
  std::int64_t rows_allowed(const Extents& extents) const;
  /// Throws `BatchError` if that is none.
  void check_cost(const Extents& extents) const;
  /// Whether `rows` have more padding than is allowed where no `max_cost` says how much.
  bool has_excess_padding(const PaddedRows& rows) const {
    return !max_cost && rows.is_mostly_padding();
  }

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
  bool avoids_padding = false;  ///< It had room for a candidate that would add too much.
};

/// Picks a batch of similar lengths. It always holds the first candidate, so that none starves.
LengthGroup group_by_length(std::span<const Candidate> candidates, const BatchLimits& limits,
                            std::int64_t most_rows);
/// Picks the first candidates, up to one that the limits do not allow.
LengthGroup group_in_order(std::span<const Candidate> candidates, const BatchLimits& limits,
                           std::int64_t most_rows);

}  // namespace oxcart
