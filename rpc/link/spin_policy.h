#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Decides whether a waiter should spin before it sleeps.
///
/// Spinning is pointless while waits last longer than any spin. Otherwise it costs nothing on a
/// spare core. Under a CPU quota that runs out it takes time from real work, and pays only while
/// waits are shorter than a sleep costs. Any thread may call this: a race only misjudges one wait.
class SpinPolicy {
 public:
  /// No spin is longer.
  static constexpr Duration kLongWait = std::chrono::milliseconds(1);
  static constexpr int kLongWaitsToGiveUp = 3;
  /// The CPU time of going to sleep and being woken.
  static constexpr Duration kCostOfSleep = std::chrono::microseconds(12);
  static constexpr Duration kThrottledFor = std::chrono::seconds(10);
  /// Waits are short only while both ends spin. So all spin at the start of each period, by a clock
  /// that the processes of a host share.
  static constexpr Duration kTrialEvery = std::chrono::milliseconds(257);
  static constexpr Duration kTrialFor = std::chrono::milliseconds(2);

  void on_quota_exhausted(TimePoint now) { throttled_until_.store(now + kThrottledFor, kRelaxed); }

  bool may_spin(TimePoint now) const {
    if (long_waits_.load(kRelaxed) >= kLongWaitsToGiveUp) return false;
    return !is_throttled(now) || usual_spin_.load(kRelaxed) < kCostOfSleep ||
           now.time_since_epoch() % kTrialEvery < kTrialFor;
  }

  /// `wait` is the whole length of a wait that ended in a sleep.
  void on_slept(Duration wait) {
    const int more = std::min(long_waits_.load(kRelaxed) + 1, kLongWaitsToGiveUp);
    long_waits_.store(wait > kLongWait ? more : 0, kRelaxed);
  }

  void on_spin(TimePoint start, TimePoint end, bool succeeded) {
    if (succeeded && long_waits_.load(kRelaxed) > 0) long_waits_.store(0, kRelaxed);
    if (!is_throttled(start)) return;
    // A long spin counts for little, since it may be the quota's own pause.
    constexpr Duration kWasted = 4 * kCostOfSleep;
    const Duration spin = succeeded ? std::min(end - start, kWasted) : kWasted;
    const Duration usual = usual_spin_.load(kRelaxed);
    usual_spin_.store(usual + (spin - usual) / 64, kRelaxed);
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  bool is_throttled(TimePoint now) const { return now < throttled_until_.load(kRelaxed); }

  std::atomic<int> long_waits_{0};  // In a row.
  std::atomic<TimePoint> throttled_until_{TimePoint::min()};
  std::atomic<Duration> usual_spin_{Duration::zero()};
};

}  // namespace oxcart::rpc
