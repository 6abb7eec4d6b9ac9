#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Durations, as a histogram. Its bounds run from 1 µs to 9,000 s, each within 15% of the last, and
/// include 1, 2.5 and 5 times every power of ten.
struct Timing {
  void add(Duration sample);
  Timing& operator+=(const Timing& other);
  /// A bound that `percent` of the samples are within. Zero if there are none.
  Duration percentile(double percent) const;
  /// The upper bound and the count of each bucket that has samples, in rising order. Samples past
  /// the last bound are given with `longest`.
  std::vector<std::pair<Duration, std::uint64_t>> histogram() const;

  std::uint64_t count = 0;
  Duration total{};
  Duration longest{};

 private:
  static constexpr std::size_t kBuckets = 201;

  std::array<std::uint64_t, kBuckets> buckets_{};
};

}  // namespace oxcart::rpc
