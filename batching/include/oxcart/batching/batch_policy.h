#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "oxcart/batching/extents.h"

namespace oxcart {

enum class CloseReason : std::uint8_t { kFull, kMaxWait, kIdle, kDrain, kMaxCost };

/// Decides which tasks run together, and when. It sees only their lanes and sizes, and has no
/// I/O, threads or clock. Tasks share a batch only within a lane, and the oldest goes first.
/// Among ragged tasks, it takes along those of the nearest lengths.
template <typename Task>
class BatchPolicy {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;
  using Duration = TimePoint::duration;

  /// Some or all of a task's rows.
  struct Slice {
    Task task;
    std::int64_t offset;
    std::int64_t rows;
  };

  struct Batch {
    std::vector<Slice> slices;
    std::int64_t rows = 0;
    CloseReason reason = CloseReason::kFull;
  };

  /// With no `max_wait`, whatever is queued is ready. With `Duration::max()`, only a full batch is.
  BatchPolicy(BatchLimits limits, std::optional<Duration> max_wait)
      : limits_(std::move(limits)), max_wait_(max_wait) {}

  std::size_t size() const { return size_; }
  std::size_t lane_count() const { return lanes_.size(); }

  /// The limits must allow one row of `extents`.
  void add(Task task, std::uint64_t lane_key, std::int64_t rows, TimePoint now,
           Extents extents = {}) {
    Lane& lane = lanes_[lane_key];
    lane.key = lane_key;
    lane.extents.widen(extents);
    const bool may_split = rows > limits_.rows_allowed(extents) || max_wait_ == Duration::max();
    lane.entries.push_back(
        {{std::move(task), 0, rows}, std::move(extents), may_split, next_order_++, now});
    lane.rows += rows;
    ++size_;
    relist(lane);
  }

  /// From now on nothing waits for a batch to fill.
  void drain() { draining_ = true; }

  /// When the oldest task of the batch that `take` would give arrived.
  std::optional<TimePoint> ready_since(TimePoint now) const {
    const Lane* lane = ready_lane(now);
    return lane != nullptr ? std::optional(lane->entries.front().arrival) : std::nullopt;
  }

  /// When a batch becomes ready if nothing else arrives.
  TimePoint next_due() const {
    return by_age_.empty() ? TimePoint::max() : due(*by_age_.begin()->second);
  }

  /// The next batch, if one is ready. Tasks for which `is_dead` holds are removed on the way.
  template <typename IsDead>
  std::optional<Batch> take(TimePoint now, const IsDead& is_dead) {
    while (Lane* lane = ready_lane(now)) {
      unlist(*lane);
      std::optional<Batch> batch;
      if (!prune(*lane, rows_considered(*lane), is_dead)) batch = cut(*lane);
      remeasure(*lane);
      relist(*lane);
      if (batch) return batch;
    }
    return std::nullopt;
  }

  template <typename IsDead>
  void remove_if(const IsDead& is_dead) {
    for (auto next = lanes_.begin(); next != lanes_.end();) {
      Lane& lane = (next++)->second;
      unlist(lane);
      prune(lane, lane.rows + 1, is_dead);
      remeasure(lane);
      relist(lane);
    }
  }

 private:
  struct Entry {
    Slice rest;
    Extents extents;
    bool may_split;  // A task that fits some batch stays whole, unless only full batches will do.
    std::uint64_t order;
    TimePoint arrival;
  };

  struct Lane {
    std::uint64_t key = 0;
    std::deque<Entry> entries;
    std::int64_t rows = 0;
    Extents extents;  // It holds the tasks of the first `max_size` rows at least.
  };

  // Grouping by length chooses among the oldest tasks of so many batches.
  static constexpr std::int64_t kBatchesConsidered = 8;

  bool is_full(const Lane& lane) const { return lane.rows >= limits_.rows_allowed(lane.extents); }

  std::int64_t rows_considered(const Lane& lane) const {
    if (lane.extents.empty()) return limits_.max_size;
    return lane.rows / kBatchesConsidered < limits_.max_size
               ? lane.rows + 1
               : limits_.max_size * kBatchesConsidered;
  }

  void remeasure(Lane& lane) const {
    if (lane.extents.empty()) return;
    lane.extents = {};
    std::int64_t rows = 0;
    for (auto entry = lane.entries.begin(); entry != lane.entries.end() && rows < limits_.max_size;
         ++entry) {
      lane.extents.widen(entry->extents);
      rows += entry->rest.rows;
    }
  }

  TimePoint due(const Lane& lane) const {
    const TimePoint arrival = lane.entries.front().arrival;
    if (draining_ || !max_wait_) return arrival;
    return *max_wait_ >= TimePoint::max() - arrival ? TimePoint::max() : arrival + *max_wait_;
  }

  Lane* ready_lane(TimePoint now) const {
    if (by_age_.empty()) return nullptr;
    if (draining_ || !max_wait_ || next_due() <= now) return by_age_.begin()->second;
    return full_by_age_.empty() ? nullptr : full_by_age_.begin()->second;
  }

  // Looks at the tasks that hold the first `rows` rows, and returns whether any was removed.
  template <typename IsDead>
  bool prune(Lane& lane, std::int64_t rows, const IsDead& is_dead) {
    auto kept = lane.entries.begin();
    auto next = kept;
    for (; next != lane.entries.end() && rows > 0; ++next) {
      if (is_dead(next->rest.task)) {
        lane.rows -= next->rest.rows;
        --size_;
        continue;
      }
      rows -= next->rest.rows;
      if (kept != next) *kept = std::move(*next);
      ++kept;
    }
    if (kept == next) return false;
    lane.entries.erase(kept, next);
    return true;
  }

  // Moves a batch of similar lengths to the front, and returns its tasks and its limit of rows.
  std::pair<std::size_t, std::int64_t> gather(Lane& lane) const {
    std::vector<Candidate> candidates;
    for (std::int64_t rows = rows_considered(lane); const Entry& entry : lane.entries) {
      candidates.push_back({entry.rest.rows, &entry.extents, entry.may_split});
      rows -= entry.rest.rows;
      if (rows <= 0) break;
    }
    LengthGroup group = group_by_length(candidates, limits_);
    std::vector<bool> chosen(candidates.size());
    for (const std::size_t i : group.members) chosen[i] = true;
    std::vector<std::size_t> order = group.members;
    // Rows are in the order of arrival, unless the last task must come last to be cut short.
    std::int64_t rows = 0;
    for (const std::size_t i : order) rows += candidates[i].rows;
    std::sort(order.begin(), order.end() - (rows > group.rows_allowed ? 1 : 0));
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      if (!chosen[i]) order.push_back(i);
    }
    std::vector<Entry> arranged;
    arranged.reserve(order.size());
    for (const std::size_t i : order) arranged.push_back(std::move(lane.entries[i]));
    std::ranges::move(arranged, lane.entries.begin());
    return {group.members.size(), group.rows_allowed};
  }

  Batch cut(Lane& lane) {
    Batch batch;
    batch.reason = is_full(lane) ? CloseReason::kFull
                   : draining_   ? CloseReason::kDrain
                   : max_wait_   ? CloseReason::kMaxWait
                                 : CloseReason::kIdle;
    const bool grouped = !lane.extents.empty();
    const auto [tasks, limit] =
        grouped ? gather(lane) : std::pair(lane.entries.size(), limits_.max_size);
    batch.slices.reserve(std::min<std::size_t>(tasks, limit));
    // All of a group goes: a task of no rows that stayed would be ahead of older ones.
    while (batch.slices.size() < tasks && (grouped || batch.rows < limit)) {
      Entry& entry = lane.entries.front();
      const std::int64_t room = limit - batch.rows;
      if (entry.rest.rows <= room) {
        batch.rows += entry.rest.rows;
        batch.slices.push_back(std::move(entry.rest));
        lane.entries.pop_front();
        --size_;
      } else if (entry.may_split) {
        batch.rows += room;
        batch.slices.push_back({entry.rest.task, entry.rest.offset, room});
        entry.rest.offset += room;
        entry.rest.rows -= room;
        const auto next = lane.entries.begin() + 1;  // Its rest goes back to its place by age.
        std::rotate(
            lane.entries.begin(), next,
            std::ranges::lower_bound(next, lane.entries.end(), entry.order, {}, &Entry::order));
      } else {
        break;
      }
    }
    if (batch.reason == CloseReason::kFull && limits_.max_cost && batch.rows < limits_.max_size) {
      batch.reason = CloseReason::kMaxCost;
    }
    lane.rows -= batch.rows;
    return batch;
  }

  void unlist(const Lane& lane) {
    if (lane.entries.empty()) return;
    by_age_.erase(lane.entries.front().order);
    full_by_age_.erase(lane.entries.front().order);
  }

  // Destroys the lane if it is empty.
  void relist(Lane& lane) {
    if (lane.entries.empty()) {
      lanes_.erase(std::uint64_t{lane.key});
      return;
    }
    by_age_.try_emplace(lane.entries.front().order, &lane);
    if (is_full(lane)) full_by_age_.try_emplace(lane.entries.front().order, &lane);
  }

  BatchLimits limits_;
  std::optional<Duration> max_wait_;
  bool draining_ = false;
  std::size_t size_ = 0;
  std::uint64_t next_order_ = 0;
  std::unordered_map<std::uint64_t, Lane> lanes_;
  // Lanes by the order of their first task, so that many lanes cost no more than a few.
  std::map<std::uint64_t, Lane*> by_age_;
  std::map<std::uint64_t, Lane*> full_by_age_;
};

}  // namespace oxcart
