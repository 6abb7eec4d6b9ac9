#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace oxcart {

/// Finds slots in proportion to their masses, and knows the least mass. A node is always added up
/// anew from its children, so rounding errors cannot build up.
class SumTree {
 public:
  /// The mass of a slot that holds no item. It adds up as 0 does, but `is_item` tells it apart.
  static constexpr double kNoItem = -0.0;
  /// No total of such masses can overflow.
  static constexpr double kMaxMass = 1e280;

  static bool is_item(double mass) { return !std::signbit(mass); }
  static std::int64_t bytes_for(std::int64_t slots);

  /// `zeros` has `bytes_for(slots)`, is aligned to a cache line, and outlives the tree.
  SumTree(std::int64_t slots, char* zeros);

  double mass(std::int64_t slot) const { return *masses(slot); }
  const double* masses(std::int64_t first) const { return levels_.front().sums + first; }
  /// The slots whose mass is above 0.
  std::int64_t count() const { return count_; }
  double total() const { return *levels_.back().sums; }
  /// Of those above 0.
  double least() const;

  /// The totals are stale until the slot is refreshed.
  void set(std::int64_t slot, double mass) {
    double& leaf = levels_.front().sums[slot];
    count_ += std::int64_t{mass > 0} - std::int64_t{leaf > 0};
    leaf = mass;
  }
  /// It overwrites `slots`.
  void refresh(std::span<std::int64_t> slots);
  void refresh(std::int64_t first, std::int64_t end);

  /// For each of the `points`, which are from 0 to `total` and are overwritten, finds the slot that
  /// covers it. That is never one of mass 0. `count` must be above 0.
  void find(std::span<double> points, std::span<std::int64_t> slots) const;

 private:
  struct Level {
    std::int64_t size;
    double* sums;
    std::uint64_t* least_keys;  // Null for the leaves.
  };

  void add_up(std::size_t level, std::int64_t node);
  void refresh(std::size_t level, std::int64_t first, std::int64_t end);

  std::vector<Level> levels_;  // From the leaves to the root.
  std::int64_t count_ = 0;
};

}  // namespace oxcart
