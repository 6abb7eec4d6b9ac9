#include "oxcart/rpc/timing.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <limits>

namespace oxcart::rpc {
namespace {

using std::chrono::nanoseconds;

constexpr std::array<std::int64_t, 20> kFirstDecade{1000, 1100, 1250, 1400, 1600, 1800, 2000,
                                                    2250, 2500, 2800, 3200, 3600, 4000, 4500,
                                                    5000, 5600, 6300, 7100, 8000, 9000};
constexpr std::size_t kDecades = 10;

constexpr auto kBounds = [] {
  std::array<std::int64_t, kDecades * kFirstDecade.size() + 1> bounds{};
  std::ranges::copy(kFirstDecade, bounds.begin());
  for (std::size_t i = kFirstDecade.size(); i < bounds.size(); ++i) {
    bounds[i] = 10 * bounds[i - kFirstDecade.size()];
  }
  bounds.back() = std::numeric_limits<std::int64_t>::max();
  return bounds;
}();

// By a sample's width in bits, the first bucket that it could be in. It is at most 7 further on.
constexpr auto kFirstByWidth = [] {
  std::array<std::uint8_t, 64> first{};
  for (std::size_t width = 1; width < first.size(); ++width) {
    first[width] =
        std::ranges::lower_bound(kBounds, std::int64_t{1} << (width - 1)) - kBounds.begin();
  }
  return first;
}();

}  // namespace

void Timing::add(Duration sample) {
  static_assert(kBuckets == kBounds.size());
  sample = std::max(sample, Duration::zero());
  const std::int64_t length = nanoseconds(sample).count();
  std::size_t bucket = kFirstByWidth[std::bit_width(static_cast<std::uint64_t>(length))];
  while (kBounds[bucket] < length) ++bucket;
  ++buckets_[bucket];
  ++count;
  total += sample;
  longest = std::max(longest, sample);
}

Timing& Timing::operator+=(const Timing& other) {
  for (std::size_t i = 0; i < kBuckets; ++i) buckets_[i] += other.buckets_[i];
  count += other.count;
  total += other.total;
  longest = std::max(longest, other.longest);
  return *this;
}

Duration Timing::percentile(double percent) const {
  std::uint64_t within = 0;
  for (std::size_t i = 0; i < kBuckets; ++i) {
    within += buckets_[i];
    if (within > 0 && 100 * static_cast<double>(within) >= percent * static_cast<double>(count)) {
      return std::min<Duration>(nanoseconds(kBounds[i]), longest);
    }
  }
  return longest;
}

std::vector<std::pair<Duration, std::uint64_t>> Timing::histogram() const {
  std::vector<std::pair<Duration, std::uint64_t>> filled;
  for (std::size_t i = 0; i < kBuckets; ++i) {
    if (buckets_[i] == 0) continue;
    filled.emplace_back(i + 1 < kBuckets ? nanoseconds(kBounds[i]) : longest, buckets_[i]);
  }
  return filled;
}

}  // namespace oxcart::rpc
