#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Decides whether a waiter may yield its core, or should sleep.
///
/// A yield is the cheapest way to pass a core among threads that wait for each other. But a thread
/// that only computes keeps the core for a whole time slice, and input can wake a thread that
/// sleeps, but not one that has yielded.
/// Any thread may call this: a race only misjudges one pause.
class YieldPolicy {
 public:
  /// A yield this long has given away a time slice.
  static constexpr Duration kLongYield = std::chrono::milliseconds(1);
  /// This many short yields in a row show that the long ones before them were chance. It is few,
  /// because callers that share a core are better off yielding despite a long one now and then.
  static constexpr int kShortYieldsToForget = 2;
  static constexpr Duration kFirstPause = std::chrono::milliseconds(2);
  static constexpr int kPauseGrowth = 4;
  static constexpr Duration kLongestPause = std::chrono::milliseconds(250);

  bool may_yield(TimePoint now) const { return now >= paused_until_.load(kRelaxed); }

  void on_yield(TimePoint start, TimePoint end) {
    if (!may_yield(start)) return;  // Another thread has reported the same delay.
    const int short_yields_needed = short_yields_needed_.load(kRelaxed);
    if (end - start < kLongYield) {
      if (short_yields_needed > 0) short_yields_needed_.store(short_yields_needed - 1, kRelaxed);
      return;
    }
    const Duration pause =
        short_yields_needed > 0
            ? std::clamp(kPauseGrowth * pause_.load(kRelaxed), kFirstPause, kLongestPause)
            : Duration::zero();
    short_yields_needed_.store(kShortYieldsToForget, kRelaxed);
    pause_.store(pause, kRelaxed);
    paused_until_.store(end + pause, kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  std::atomic<TimePoint> paused_until_{TimePoint::min()};
  std::atomic<Duration> pause_{Duration::zero()};
  std::atomic<int> short_yields_needed_{0};  // To forget the last long one.
};

}  // namespace oxcart::rpc
