#include "oxcart/batching/extents.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();

// Rows of random lengths stay below this multiple, so that only outliers part a batch.
constexpr double kMostPaddedPerReal = 8;
// It holds 256 rows of 1,800 token ids, so that a long text among short ones parts no batch.
constexpr double kHarmlessBytes = 4 << 20;

// Grows a group from the first candidate on, within the limits.
class GroupBuilder {
 public:
  // The group as it would be with one more candidate.
  struct Offer {
    std::size_t index;
    PaddedRows rows;
    std::int64_t rows_allowed;
    double added_padding;
  };

  GroupBuilder(std::span<const Candidate> candidates, const BatchLimits& limits,
               std::int64_t most_rows)
      : candidates_(candidates), limits_(limits), most_rows_(most_rows) {
    const Candidate& first = candidates.front();
    group_ = {{0}, std::clamp<std::int64_t>(limits.rows_allowed(*first.extents), 1, most_rows)};
    rows_.add(*first.extents, std::min(first.rows, group_.rows_allowed));
  }

  bool is_full() const { return rows_.count() >= group_.rows_allowed; }

  std::optional<Offer> offer(std::size_t index) {
    const Candidate& candidate = candidates_[index];
    PaddedRows rows = rows_;
    rows.add(*candidate.extents, 0);
    const std::int64_t allowed = std::min(limits_.rows_allowed(rows.extents()), most_rows_);
    const std::int64_t room = allowed - rows.count();
    if (room <= 0 || (!candidate.may_split && candidate.rows > room)) return std::nullopt;
    rows.add(*candidate.extents, std::min(candidate.rows, room));
    if (limits_.has_excess_padding(rows)) {
      group_.avoids_padding = true;
      return std::nullopt;
    }
    const auto padding = [&rows](std::int64_t count, const Extents& before) {
      return static_cast<double>(count) *
             static_cast<double>(rows.extents().positions() - before.positions());
    };
    const double added =
        padding(rows_.count(), rows_.extents()) + padding(candidate.rows, *candidate.extents);
    return Offer{index, std::move(rows), allowed, added};
  }

  void take(Offer offer) {
    group_.members.push_back(offer.index);
    group_.rows_allowed = offer.rows_allowed;
    rows_ = std::move(offer.rows);
  }

  LengthGroup finish() && { return std::move(group_); }

 private:
  std::span<const Candidate> candidates_;
  const BatchLimits& limits_;
  std::int64_t most_rows_;
  PaddedRows rows_;
  LengthGroup group_{};
};

}  // namespace

void Extents::widen(const Extents& other) {
  leaves_.resize(std::max(leaves_.size(), other.leaves_.size()));
  for (std::size_t leaf = 0; leaf < other.leaves_.size(); ++leaf) {
    leaves_[leaf].position_bytes = other.leaves_[leaf].position_bytes;
    Shape& ours = leaves_[leaf].sizes;
    const Shape& theirs = other.leaves_[leaf].sizes;
    ours.resize(std::max(ours.size(), theirs.size()));
    for (std::size_t i = 0; i < theirs.size(); ++i) ours[i] = std::max(ours[i], theirs[i]);
  }
}

std::int64_t Extents::positions() const {
  std::int64_t most = 0;
  for (const auto& [sizes, position_bytes] : leaves_) {
    std::int64_t product = 1;
    for (const std::int64_t size : sizes) {
      if (__builtin_mul_overflow(product, size, &product)) product = kMost;
    }
    most = std::max(most, product);
  }
  return most;
}

double Extents::bytes() const {
  double total = 0;
  for (const auto& [sizes, position_bytes] : leaves_) {
    double bytes = position_bytes;
    for (const std::int64_t size : sizes) bytes *= static_cast<double>(size);
    total += bytes;
  }
  return total;
}

bool PaddedRows::is_mostly_padding() const {
  return static_cast<double>(count_) * extents_.bytes() >
         std::max(kHarmlessBytes, kMostPaddedPerReal * real_bytes_);
}

void PaddedRows::add(const Extents& row, std::int64_t count) {
  extents_.widen(row);
  count_ += count;
  real_bytes_ += static_cast<double>(count) * row.bytes();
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

void BatchLimits::check_cost(const Extents& extents) const {
  if (rows_allowed(extents) > 0) return;
  const std::int64_t least = rounded_up(1);
  throw BatchError(fmt::format(
      "one row has {} padded positions{}, and max_cost is {}", extents.positions(),
      least > 1 ? fmt::format(", the smallest of sizes is {} rows", least) : "", max_cost.value()));
}

// With the candidates in order of length, the group spreads out from the first one's place, each
// time to the side that adds less padding.
LengthGroup group_by_length(std::span<const Candidate> candidates, const BatchLimits& limits,
                            std::int64_t most_rows) {
  std::vector<std::pair<std::int64_t, std::size_t>> by_length(candidates.size());
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    by_length[i] = {candidates[i].extents->positions(), i};
  }
  const auto first = by_length.front();
  std::ranges::sort(by_length);
  auto low = std::ranges::lower_bound(by_length, first);
  auto high = low + 1;

  GroupBuilder group(candidates, limits, most_rows);
  while (!group.is_full()) {
    auto shorter = low != by_length.begin() ? group.offer(low[-1].second) : std::nullopt;
    auto longer = high != by_length.end() ? group.offer(high->second) : std::nullopt;
    if (longer && (!shorter || longer->added_padding <= shorter->added_padding)) {
      group.take(std::move(*longer));
      ++high;
    } else if (shorter) {
      group.take(std::move(*shorter));
      --low;
    } else {
      break;
    }
  }
  return std::move(group).finish();
}

LengthGroup group_in_order(std::span<const Candidate> candidates, const BatchLimits& limits,
                           std::int64_t most_rows) {
  GroupBuilder group(candidates, limits, most_rows);
  for (std::size_t next = 1; next < candidates.size() && !group.is_full(); ++next) {
    auto offer = group.offer(next);
    if (!offer) break;
    group.take(std::move(*offer));
  }
  return std::move(group).finish();
}

}  // namespace oxcart
