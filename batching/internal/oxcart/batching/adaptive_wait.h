#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "oxcart/batching/cost_model.h"

namespace oxcart {

/// Learns how long a batch that is not full should wait for more calls. It has no I/O, threads or
/// clock.
///
/// A call that joins a batch saves the fixed cost of another, so that cost bounds every wait.
/// Within it there are two reasons to wait: callers that were just answered and tend to call again
/// at once, and a burst that is still arriving.
class AdaptiveWait {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;
  using Duration = TimePoint::duration;
  using CallerKey = const void*;

  struct BatchRun {
    TimePoint start;
    std::int64_t rows = 0;
    std::vector<CallerKey> callers;  ///< One for each call that it completes.
  };

  struct Queue {
    std::size_t calls;
    std::int64_t rows;
    TimePoint oldest;
    TimePoint first_deadline;
  };

  /// So many batches can run at once.
  explicit AdaptiveWait(std::size_t workers) : workers_(workers) {}

  /// Each arrival is followed by a withdrawal, or by the end of a run that lists its caller.
  void on_arrival(CallerKey key, TimePoint now);
  void on_withdrawal(CallerKey key);
  /// The caller is not waited for until it calls again. It may be unknown, or have calls left.
  void on_departure(CallerKey key);
  void on_start();
  /// Before the answers leave. Only a run that succeeded says what the function costs.
  void on_end(const BatchRun& run, TimePoint now, bool succeeded);

  /// When the queue should become a batch, if nothing else happens. It may be in the past.
  TimePoint due(const Queue& queue) const;
  std::size_t caller_count() const { return callers_.size(); }

 private:
  // A caller that blocks, or keeps so many calls in flight, has the same number unanswered
  // whenever a batch ends: its window.
  struct Caller {
    bool is_waiting() const { return has_left || (is_steady && unanswered >= window); }

    std::int64_t unanswered = 0;
    std::int64_t window = 1;
    bool is_steady = true;
    bool has_left = false;
    bool is_away = false;  // It has yet to fill its window since it was answered.
    int promptness = 0;    // Rises when it comes back within the fixed cost, and falls when not.
    std::uint64_t answered_by = 0;  // A count of `ends_`.
    TimePoint answered_at;
  };

  template <typename Change>
  void update(Caller& caller, const Change& change);
  std::int64_t expected_of(const Caller& caller) const;
  void answer(Caller& caller, TimePoint now);
  void measure_gap(TimePoint now);
  void forget_departed(TimePoint now);
  bool is_probing() const;
  TimePoint end_of_returns(const Queue& queue) const;
  TimePoint end_of_burst(const Queue& queue) const;

  std::size_t workers_;
  CostModel cost_;
  std::size_t running_ = 0;
  std::uint64_t starts_ = 0;
  std::uint64_t ends_ = 0;
  std::uint64_t calm_from_ = 0;  // A count of `ends_`.
  TimePoint last_end_;
  TimePoint last_arrival_;

  std::unordered_map<CallerKey, Caller> callers_;
  TimePoint next_forgetting_;
  std::int64_t not_waiting_ = 0;  // Callers that could send more.
  std::int64_t expected_ = 0;     // Calls that the last batch's callers should soon make.

  bool was_a_return_ = false;  // The last arrival was, and so no part of a burst.
  double share_of_close_gaps_ = 0;
  Duration close_gap_{};
};

}  // namespace oxcart
