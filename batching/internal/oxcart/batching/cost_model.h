#pragma once

#include <array>
#include <chrono>
#include <cstdint>

namespace oxcart {

/// What a function's batches take, as a fixed cost and a cost for each row.
class CostModel {
 public:
  using Duration = std::chrono::steady_clock::duration;

  void observe(std::int64_t rows, Duration time);

  /// What one batch saves over two. Zero until it is known, and all of a batch's time while only
  /// one size has been seen.
  Duration fixed() const { return fixed_; }
  Duration predict(std::int64_t rows) const;
  /// Whether sizes far enough apart have been seen to tell the two costs apart.
  bool has_slope() const { return has_slope_; }

 private:
  struct Point {
    double rows = 0;
    double ticks = 0;
  };

  void fit(Duration latest);

  // One for each doubling of the size, so that a steady size does not wipe out the slope.
  std::array<Point, 16> points_{};
  bool is_warm_ = false;
  bool has_slope_ = false;
  Duration fixed_{};
  double ticks_per_row_ = 0;
};

}  // namespace oxcart
