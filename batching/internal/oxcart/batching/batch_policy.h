#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "oxcart/batching/adaptive_wait.h"
#include "oxcart/batching/extents.h"
#include "oxcart/batching/fair_share.h"
#include "oxcart/batching/measures.h"

namespace oxcart {

/// Decides which tasks run together, and when. It sees only their lanes and sizes, and has no
/// I/O, threads or clock. Tasks share a batch only within a lane, and go by rank, then age.
/// Among ragged tasks, it takes along those of the nearest lengths.
template <typename Task, template <typename> class Allocator = std::allocator>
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

  struct Origin {
    AdaptiveWait::CallerKey caller = nullptr;
    TimePoint deadline = TimePoint::max();
  };

  struct Batch {
    std::vector<Slice> slices;
    std::int64_t rows = 0;
    CloseReason reason = CloseReason::kFull;
    AdaptiveWait::BatchRun run;  ///< For `finish`.
  };

  /// With no `max_wait`, it learns how long to wait. With `Duration::max()`, only a full batch is
  /// ready. `workers` batches can run at once.
  BatchPolicy(BatchLimits limits, std::optional<Duration> max_wait, std::size_t workers = 1)
      : limits_(std::move(limits)), max_wait_(max_wait), adaptive_wait_(workers) {}

  std::size_t size() const { return size_; }
  std::size_t lane_count() const { return lanes_.size(); }

  /// The limits must allow one row of `extents`.
  void add(Task task, std::uint64_t lane_key, std::int64_t rows, TimePoint arrival,
           Extents extents = {}, Rank rank = {}, Origin origin = {}) {
    if (!max_wait_) adaptive_wait_.on_arrival(origin.caller, arrival);
    Lane& lane = lanes_[lane_key];
    const Place place{rank, next_order_++};
    const bool moves_up = !lane.entries.empty() && (place < lane.first() || arrival < lane.oldest);
    if (moves_up) unlist(lane);
    lane.key = lane_key;
    lane.extents.widen(extents);
    lane.oldest = std::min(lane.oldest, arrival);
    lane.first_deadline = std::min(lane.first_deadline, origin.deadline);
    const bool may_split = rows > limits_.rows_allowed(extents) ||
                           (max_wait_ == Duration::max() && !keeps_tasks_whole_);
    lane.entries.emplace_hint(
        lane.entries.end(), place,
        Entry{{std::move(task), 0, rows}, std::move(extents), may_split, arrival, origin});
    lane.rows += rows;
    ++size_;
    relist(lane);
  }

  /// Says that a batch has run, before its answers leave.
  void finish(const AdaptiveWait::BatchRun& run, TimePoint now, bool succeeded) {
    if (!max_wait_) adaptive_wait_.on_end(run, now, succeeded);
  }

  void on_departure(AdaptiveWait::CallerKey caller) { adaptive_wait_.on_departure(caller); }

  /// From now on nothing waits for a batch to fill.
  void drain() { draining_ = true; }
  /// While it is set, nothing waits for a batch to fill.
  void set_hurried(bool is_hurried) { is_hurried_ = is_hurried; }
  /// From now on, grouping by length never lets a task pass an earlier one of its caller.
  void keep_callers_order() { keeps_callers_order_ = true; }
  /// From now on, a task that fits some batch is not split to fill one.
  void keep_tasks_whole() { keeps_tasks_whole_ = true; }
  /// Batches have at most so many rows, which must be positive, until it is set again.
  void set_room(std::int64_t rows) { room_ = rows; }

  /// The rank of the first task of the batch that `take` would give.
  std::optional<Rank> ready_rank(TimePoint now) const {
    const Lane* lane = ready_lane(now);
    return lane != nullptr ? std::optional(lane->first().first) : std::nullopt;
  }

  /// When a batch becomes ready if nothing else arrives.
  TimePoint next_due() const {
    if (by_rank_.empty()) return TimePoint::max();
    return due(*(max_wait_ ? by_age_.begin()->second : by_rank_.begin()->second));
  }

  /// The next batch, if one is ready. Tasks for which `is_dead` holds are removed on the way.
  template <typename IsDead>
  std::optional<Batch> take(TimePoint now, const IsDead& is_dead) {
    while (Lane* lane = ready_lane(now)) {
      unlist(*lane);
      std::optional<Batch> batch;
      if (!prune(*lane, rows_considered(*lane), is_dead)) batch = cut(*lane, now);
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
  using Place = std::pair<Rank, std::uint64_t>;
  template <typename Key, typename T>
  using Map = std::map<Key, T, std::less<Key>, Allocator<std::pair<const Key, T>>>;

  struct Entry {
    Slice rest;
    Extents extents;
    bool may_split;  // A task that fits some batch stays whole, unless only full batches will do.
    TimePoint arrival;
    Origin origin;
  };
  using Entries = Map<Place, Entry>;

  struct Lane {
    const Place& first() const { return entries.begin()->first; }

    std::uint64_t key = 0;
    Entries entries;
    std::int64_t rows = 0;
    // Of a full batch that was parted to save padding. They must not wait for another to fill.
    std::int64_t rows_owed = 0;
    // These three cover the tasks of the first `max_size` rows at least.
    Extents extents;
    TimePoint oldest = TimePoint::max();
    TimePoint first_deadline = TimePoint::max();
  };

  // Grouping by length chooses among the first tasks of so many batches.
  static constexpr std::int64_t kBatchesConsidered = 8;

  bool is_full(const Lane& lane) const {
    return lane.rows_owed > 0 || lane.rows >= limits_.rows_allowed(lane.extents);
  }

  std::int64_t rows_considered(const Lane& lane) const {
    if (lane.extents.empty()) return limits_.max_size;
    return lane.rows / kBatchesConsidered < limits_.max_size
               ? lane.rows + 1
               : limits_.max_size * kBatchesConsidered;
  }

  void remeasure(Lane& lane) const {
    lane.extents = {};
    lane.oldest = lane.first_deadline = TimePoint::max();
    for (std::int64_t rows = 0; const auto& [place, entry] : lane.entries) {
      lane.extents.widen(entry.extents);
      lane.oldest = std::min(lane.oldest, entry.arrival);
      lane.first_deadline = std::min(lane.first_deadline, entry.origin.deadline);
      rows += entry.rest.rows;
      if (rows >= limits_.max_size) break;
    }
  }

  TimePoint due(const Lane& lane) const {
    if (draining_ || is_hurried_) return lane.oldest;
    if (!max_wait_) {
      // With several lanes, each fills while the others run.
      if (lanes_.size() > 1 || is_full(lane)) return lane.oldest;
      return adaptive_wait_.due({size_, lane.rows, lane.oldest, lane.first_deadline});
    }
    return *max_wait_ >= TimePoint::max() - lane.oldest ? TimePoint::max()
                                                        : lane.oldest + *max_wait_;
  }

  Lane* ready_lane(TimePoint now) const {
    if (by_rank_.empty()) return nullptr;
    Lane* const first = by_rank_.begin()->second;
    if (due(*first) <= now) return first;
    if (!max_wait_) return nullptr;
    Lane* const full = full_by_rank_.empty() ? nullptr : full_by_rank_.begin()->second;
    Lane* const oldest = by_age_.begin()->second;
    return due(*oldest) <= now && (full == nullptr || oldest->first() < full->first()) ? oldest
                                                                                       : full;
  }

  // Looks at the tasks that hold the first `rows` rows, and returns whether any was removed.
  template <typename IsDead>
  bool prune(Lane& lane, std::int64_t rows, const IsDead& is_dead) {
    const std::size_t before = size_;
    for (auto next = lane.entries.begin(); next != lane.entries.end() && rows > 0;) {
      const Slice& rest = next->second.rest;
      if (is_dead(rest.task)) {
        if (!max_wait_) adaptive_wait_.on_withdrawal(next->second.origin.caller);
        lane.rows -= rest.rows;
        --size_;
        next = lane.entries.erase(next);
      } else {
        rows -= rest.rows;
        ++next;
      }
    }
    return size_ != before;
  }

  // Moves into `batch` what it can of a task. Returns false if that was not all.
  bool move_into(Batch& batch, std::int64_t limit, Lane& lane, typename Entries::iterator entry) {
    Slice& rest = entry->second.rest;
    const std::int64_t room = limit - batch.rows;
    if (rest.rows <= room) {
      batch.rows += rest.rows;
      batch.slices.push_back(std::move(rest));
      batch.run.callers.push_back(entry->second.origin.caller);
      lane.entries.erase(entry);
      --size_;
      return true;
    }
    if (entry->second.may_split) {
      batch.rows += room;
      batch.slices.push_back({rest.task, rest.offset, room});
      rest.offset += room;
      rest.rows -= room;
    }
    return false;
  }

  void fill_in_order(Batch& batch, Lane& lane) {
    const std::int64_t limit = std::min(limits_.max_size, room_);
    batch.slices.reserve(std::min<std::size_t>(lane.entries.size(), limit));
    batch.run.callers.reserve(batch.slices.capacity());
    while (!lane.entries.empty() && batch.rows < limit &&
           move_into(batch, limit, lane, lane.entries.begin())) {
    }
  }

  static bool repeats_a_caller(const std::vector<typename Entries::iterator>& entries) {
    std::vector<AdaptiveWait::CallerKey> callers;
    callers.reserve(entries.size());
    for (const auto entry : entries) callers.push_back(entry->second.origin.caller);
    std::ranges::sort(callers);
    return std::ranges::adjacent_find(callers) != callers.end();
  }

  void fill_by_length(Batch& batch, Lane& lane) {
    std::vector<typename Entries::iterator> considered;
    std::vector<Candidate> candidates;
    std::int64_t rows = rows_considered(lane);
    for (auto next = lane.entries.begin(); next != lane.entries.end() && rows > 0; ++next) {
      const Entry& entry = next->second;
      considered.push_back(next);
      candidates.push_back({entry.rest.rows, &entry.extents, entry.may_split});
      rows -= entry.rest.rows;
    }
    const std::int64_t most_rows =
        std::min(lane.rows_owed > 0 ? lane.rows_owed : limits_.max_size, room_);
    LengthGroup group = keeps_callers_order_ && repeats_a_caller(considered)
                            ? group_in_order(candidates, limits_, most_rows)
                            : group_by_length(candidates, limits_, most_rows);
    // Rows are in the order of the queue, unless the last task must come last to be cut short.
    rows = 0;
    for (const std::size_t i : group.members) rows += candidates[i].rows;
    std::sort(group.members.begin(), group.members.end() - (rows > group.rows_allowed ? 1 : 0));
    for (const std::size_t i : group.members) {
      if (!move_into(batch, group.rows_allowed, lane, considered[i])) break;
    }
    if (batch.reason != CloseReason::kFull || batch.rows == limits_.max_size) return;
    const bool is_parted = group.avoids_padding || lane.rows_owed > 0;
    if (is_parted || limits_.max_cost) batch.reason = CloseReason::kMaxCost;
    if (is_parted && max_wait_ == Duration::max()) lane.rows_owed = most_rows - batch.rows;
  }

  Batch cut(Lane& lane, TimePoint now) {
    Batch batch;
    batch.reason = is_full(lane)               ? CloseReason::kFull
                   : draining_                 ? CloseReason::kDrain
                   : max_wait_ && !is_hurried_ ? CloseReason::kMaxWait
                                               : CloseReason::kIdle;
    if (lane.extents.empty()) {
      fill_in_order(batch, lane);
    } else {
      fill_by_length(batch, lane);
    }
    lane.rows -= batch.rows;
    batch.run.start = now;
    batch.run.rows = limits_.rounded_up(batch.rows);
    if (!max_wait_) adaptive_wait_.on_start();
    return batch;
  }

  void unlist(const Lane& lane) {
    by_rank_.erase(lane.first());
    full_by_rank_.erase(lane.first());
    by_age_.erase({lane.oldest, lane.first().second});
  }

  // Destroys the lane if it is empty.
  void relist(Lane& lane) {
    if (lane.entries.empty()) {
      lanes_.erase(std::uint64_t{lane.key});
      return;
    }
    by_rank_.try_emplace(lane.first(), &lane);
    if (!max_wait_) return;
    by_age_.try_emplace({lane.oldest, lane.first().second}, &lane);
    if (is_full(lane)) full_by_rank_.try_emplace(lane.first(), &lane);
  }

  BatchLimits limits_;
  std::optional<Duration> max_wait_;
  AdaptiveWait adaptive_wait_;  // Unused with a `max_wait`.
  bool draining_ = false;
  bool is_hurried_ = false;
  bool keeps_callers_order_ = false;
  bool keeps_tasks_whole_ = false;
  std::int64_t room_ = limits_.max_size;
  std::size_t size_ = 0;
  std::uint64_t next_order_ = 0;
  std::unordered_map<std::uint64_t, Lane> lanes_;
  // Lanes in order, so that many cost no more than a few. Only `max_wait` needs the last two.
  Map<Place, Lane*> by_rank_;
  Map<Place, Lane*> full_by_rank_;
  Map<std::pair<TimePoint, std::uint64_t>, Lane*> by_age_;
};

}  // namespace oxcart
