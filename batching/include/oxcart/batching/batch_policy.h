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

namespace oxcart {

enum class CloseReason : std::uint8_t { kFull, kMaxWait, kIdle, kDrain };

/// Decides which tasks run together, and when. It sees only their lanes and sizes, and has no
/// I/O, threads or clock. Tasks share a batch only within a lane, and the oldest goes first.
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
  BatchPolicy(std::int64_t max_size, std::optional<Duration> max_wait)
      : max_size_(max_size), max_wait_(max_wait) {}

  std::size_t size() const { return size_; }
  std::size_t lane_count() const { return lanes_.size(); }

  void add(Task task, std::uint64_t lane_key, std::int64_t rows, TimePoint now) {
    Lane& lane = lanes_[lane_key];
    lane.key = lane_key;
    lane.entries.push_back({{std::move(task), 0, rows}, rows > max_size_, next_order_++, now});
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
      if (!prune(*lane, max_size_, is_dead)) batch = cut(*lane);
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
      relist(lane);
    }
  }

 private:
  struct Entry {
    Slice rest;
    bool oversized;
    std::uint64_t order;
    TimePoint arrival;
  };

  struct Lane {
    std::uint64_t key = 0;
    std::deque<Entry> entries;
    std::int64_t rows = 0;
  };

  bool is_full(const Lane& lane) const { return lane.rows >= max_size_; }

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

  // A task that fits some batch stays whole, unless only full batches will do.
  Batch cut(Lane& lane) {
    Batch batch;
    batch.reason = is_full(lane) ? CloseReason::kFull
                   : draining_   ? CloseReason::kDrain
                   : max_wait_   ? CloseReason::kMaxWait
                                 : CloseReason::kIdle;
    batch.slices.reserve(std::min<std::size_t>(lane.entries.size(), max_size_));
    while (!lane.entries.empty() && batch.rows < max_size_) {
      Entry& entry = lane.entries.front();
      const std::int64_t room = max_size_ - batch.rows;
      if (entry.rest.rows <= room) {
        batch.rows += entry.rest.rows;
        batch.slices.push_back(std::move(entry.rest));
        lane.entries.pop_front();
        --size_;
      } else if (entry.oversized || max_wait_ == Duration::max()) {
        batch.rows += room;
        batch.slices.push_back({entry.rest.task, entry.rest.offset, room});
        entry.rest.offset += room;
        entry.rest.rows -= room;
      } else {
        break;
      }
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

  std::int64_t max_size_;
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
