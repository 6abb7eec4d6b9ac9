#include "oxcart/batching/extents.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace oxcart {
namespace {

constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();

// A group as it would be with one more candidate.
struct Offer {
  Extents extents;
  std::int64_t rows_allowed;
  double added_padding;
};

}  // namespace

void Extents::widen(const Extents& other) {
  leaves_.resize(std::max(leaves_.size(), other.leaves_.size()));
  for (std::size_t leaf = 0; leaf < other.leaves_.size(); ++leaf) {
    Shape& ours = leaves_[leaf];
    const Shape& theirs = other.leaves_[leaf];
    ours.resize(std::max(ours.size(), theirs.size()));
    for (std::size_t i = 0; i < theirs.size(); ++i) ours[i] = std::max(ours[i], theirs[i]);
  }
}

std::int64_t Extents::positions() const {
  std::int64_t most = 0;
  for (const Shape& sizes : leaves_) {
    std::int64_t product = 1;
    for (const std::int64_t size : sizes) {
      if (__builtin_mul_overflow(product, size, &product)) product = kMost;
    }
    most = std::max(most, product);
  }
  return most;
}

std::int64_t BatchLimits::rounded_up(std::int64_t rows) const {
  if (sizes.empty() || rows == 0) return rows;
  std::int64_t best = kMost;
  for (const std::int64_t size : sizes) {
    if (size >= rows) best = std::min(best, size);
  }
  return best;
}

std::int64_t BatchLimits::rows_allowed(const Extents& extents) const {
  if (!max_cost || extents.positions() == 0) return max_size;
  const std::int64_t affordable = *max_cost / extents.positions();
  std::int64_t rows = sizes.empty() ? affordable : 0;
  for (const std::int64_t size : sizes) {
    if (size <= affordable) rows = std::max(rows, size);
  }
  return std::min(rows, max_size);
}

// With the candidates in order of length, the group spreads out from the first one's place, each
// time to the side that adds less padding.
LengthGroup group_by_length(std::span<const Candidate> candidates, const BatchLimits& limits) {
  std::vector<std::pair<std::int64_t, std::size_t>> by_length(candidates.size());
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    by_length[i] = {candidates[i].extents->positions(), i};
  }
  const auto first = by_length.front();
  std::ranges::sort(by_length);
  auto low = std::ranges::lower_bound(by_length, first);
  auto high = low + 1;

  Extents extents = *candidates.front().extents;
  std::int64_t rows = candidates.front().rows;
  LengthGroup group{{0}, std::max<std::int64_t>(limits.rows_allowed(extents), 1)};
  const auto offer = [&](std::size_t index) -> std::optional<Offer> {
    const Candidate& candidate = candidates[index];
    Extents wider = extents;
    wider.widen(*candidate.extents);
    const std::int64_t allowed = limits.rows_allowed(wider);
    if (rows >= allowed || (!candidate.may_split && candidate.rows > allowed - rows)) {
      return std::nullopt;
    }
    const auto padding = [&wider](std::int64_t count, const Extents& before) {
      return static_cast<double>(count) *
             static_cast<double>(wider.positions() - before.positions());
    };
    const double added = padding(rows, extents) + padding(candidate.rows, *candidate.extents);
    return Offer{std::move(wider), allowed, added};
  };

  while (rows < group.rows_allowed && (low != by_length.begin() || high != by_length.end())) {
    std::optional<Offer> shorter = low != by_length.begin() ? offer(low[-1].second) : std::nullopt;
    std::optional<Offer> longer = high != by_length.end() ? offer(high->second) : std::nullopt;
    if (!shorter && !longer) break;
    const bool takes_longer =
        !shorter || (longer && longer->added_padding <= shorter->added_padding);
    Offer& taken = takes_longer ? *longer : *shorter;
    group.members.push_back(takes_longer ? (high++)->second : (--low)->second);
    group.rows_allowed = taken.rows_allowed;
    extents = std::move(taken.extents);
    rows += candidates[group.members.back()].rows;
  }
  return group;
}

}  // namespace oxcart
