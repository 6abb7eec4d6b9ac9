#include "oxcart/batching/cost_model.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

namespace oxcart {

void CostModel::observe(std::int64_t rows, Duration time) {
  if (!std::exchange(is_warm_, true) || rows < 1) return;  // A first run loads and compiles.
  const auto doublings = static_cast<std::size_t>(std::bit_width(std::uint64_t(rows))) - 1;
  Point& point = points_.at(std::min(doublings, points_.size() - 1));
  const Point sample{static_cast<double>(rows), static_cast<double>(time.count())};
  if (point.rows == 0 || 2 * sample.ticks < point.ticks) {
    point = sample;
  } else {
    // Noise only ever adds time, so a slow run counts for little.
    constexpr double kWeight = 0.125;
    point.rows += kWeight * (sample.rows - point.rows);
    point.ticks += kWeight * (std::min(sample.ticks, 2 * point.ticks + 1) - point.ticks);
  }
  fit(time);
}

void CostModel::fit(Duration latest) {
  const auto is_known = [](const Point& point) { return point.rows > 0; };
  const Point& low = *std::ranges::find_if(points_, is_known);
  const Point& high = *std::find_if(points_.rbegin(), points_.rend(), is_known);
  has_slope_ = high.rows >= 2 * low.rows;
  // The least slope, or one stall at a size that never comes again would end all waiting.
  std::optional<double> slope;
  for (const Point& point : points_) {
    if (point.rows < 2 * low.rows) continue;
    const double to_point = std::max(point.ticks - low.ticks, 0.0) / (point.rows - low.rows);
    slope = std::min(slope.value_or(to_point), to_point);
  }
  const double fixed = std::clamp(low.ticks - slope.value_or(0) * low.rows, 0.0, high.ticks);
  fixed_ = std::min(Duration(static_cast<Duration::rep>(fixed)), latest);
  ticks_per_row_ = has_slope_ ? (high.ticks - fixed) / high.rows : 0;
}

CostModel::Duration CostModel::predict(std::int64_t rows) const {
  return fixed_ + Duration(static_cast<Duration::rep>(ticks_per_row_ * static_cast<double>(rows)));
}

}  // namespace oxcart
