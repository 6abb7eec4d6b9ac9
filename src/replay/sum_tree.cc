#include "replay/sum_tree.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace oxcart {
namespace {

constexpr std::int64_t kFanOut = 8;  // A node's children fill one cache line.

std::int64_t parents_of(std::int64_t nodes) { return (nodes + kFanOut - 1) / kFanOut; }

// The largest key is that of the least mass above 0, and the key of 0 is 0.
std::uint64_t least_key(double mass) { return -std::bit_cast<std::uint64_t>(mass); }

template <typename Key>
std::uint64_t largest_of_eight(const Key& key) {
  return std::max(std::max(std::max(key(0), key(1)), std::max(key(2), key(3))),
                  std::max(std::max(key(4), key(5)), std::max(key(6), key(7))));
}

double sum_of_four(const double* sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); }

// Returns 1, and moves the point, if that is past the `left` half. A branch would be a coin toss.
std::int64_t passes(double& point, double left) {
  const std::int64_t is_past{point >= left};
  point -= std::bit_cast<double>(std::bit_cast<std::int64_t>(left) & -is_past);
  return is_past;
}

}  // namespace

std::int64_t SumTree::bytes_for(std::int64_t slots) {
  std::int64_t lines = parents_of(slots);
  do {
    slots = parents_of(slots);
    lines += 2 * parents_of(slots);
  } while (slots > 1);
  return lines * kFanOut * std::int64_t{sizeof(double)};
}

SumTree::SumTree(std::int64_t slots, char* zeros) {
  const auto take = [&zeros](std::int64_t nodes) {
    return std::exchange(zeros, zeros + parents_of(nodes) * kFanOut * sizeof(double));
  };
  levels_.push_back({slots, reinterpret_cast<double*>(take(slots)), nullptr});
  do {
    slots = parents_of(slots);
    levels_.push_back({slots, reinterpret_cast<double*>(take(slots)),
                       reinterpret_cast<std::uint64_t*>(take(slots))});
  } while (slots > 1);
}

double SumTree::least() const { return std::bit_cast<double>(-*levels_.back().least_keys); }

inline void SumTree::add_up(std::size_t level, std::int64_t node) {
  const Level& below = levels_[level - 1];
  const double* const sums = below.sums + node * kFanOut;
  levels_[level].sums[node] = sum_of_four(sums) + sum_of_four(sums + 4);
  levels_[level].least_keys[node] =
      level == 1 ? largest_of_eight([&](int i) { return least_key(sums[i]); })
                 : largest_of_eight([&](int i) { return below.least_keys[node * kFanOut + i]; });
}

void SumTree::refresh(std::span<std::int64_t> slots) {
  std::size_t level = 1;
  for (; level < levels_.size() && levels_[level].size > std::ssize(slots); ++level) {
    for (std::int64_t& node : slots) add_up(level, node /= kFanOut);
  }
  refresh(level, 0, levels_[level - 1].size);  // Fewer nodes are left than there are slots.
}

void SumTree::refresh(std::int64_t first, std::int64_t end) { refresh(1, first, end); }

// `first` and `end` are of the level below.
void SumTree::refresh(std::size_t level, std::int64_t first, std::int64_t end) {
  for (; level < levels_.size(); ++level) {
    first /= kFanOut;
    end = parents_of(end);
    for (std::int64_t node = first; node < end; ++node) add_up(level, node);
  }
}

// All points go down one level at a time, so that their cache misses overlap.
void SumTree::find(std::span<double> points, std::span<std::int64_t> slots) const {
  std::ranges::fill(slots, 0);
  for (std::size_t level = levels_.size() - 1; level-- > 0;) {
    const double* const sums = levels_[level].sums;
    const double* const below = levels_[level > 0 ? level - 1 : 0].sums;
    for (std::size_t i = 0; i < slots.size(); ++i) {
      double point = points[i];
      std::int64_t child = slots[i] * kFanOut;
      child += 4 * passes(point, sum_of_four(sums + child));
      child += 2 * passes(point, sums[child] + sums[child + 1]);
      child += passes(point, sums[child]);
      while (sums[child] == 0) --child;  // Rounding has carried the point past the last mass.
      if (level > 0) __builtin_prefetch(below + child * kFanOut);
      points[i] = point;
      slots[i] = child;
    }
  }
}

}  // namespace oxcart
