#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// How the calls to one function of one peer have lately gone, and when to try it again.
class Health {
 public:
  /// Whether a call has ended, either way.
  bool is_known() const { return samples_ > 0 || has_opened_session_; }
  /// Over about the last `kSamples` calls.
  double failure_rate() const { return failure_rate_; }

  void on_success() {
    if (samples_ == kSamples && failure_rate_ == 0) return;
    add_sample(0);
    failures_in_a_row_ = turns_to_skip_ = 0;
    retry_at_ = {};
  }

  // A failing peer is tried again only after some turns and some time. The turns keep such probes
  // rare for a slow caller, and the time does so for a fast one.
  void on_failure(TimePoint now) {
    add_sample(1);
    failures_in_a_row_ = std::min(failures_in_a_row_ + 1, kMostDoublings);
    skip_turns();
    retry_at_ = now + kShortestPause * (1 << failures_in_a_row_);
  }

  /// Only the session's calls will show whether the function works, so this uses up the probe.
  void on_session_opened(TimePoint now) {
    has_opened_session_ = true;
    skip_turns();
    retry_at_ = std::max(retry_at_, now);
  }

  /// Counts a turn, which is one choice among replicas. Returns whether a peer that is being passed
  /// over should get a call again.
  bool take_turn(TimePoint now) {
    if (turns_to_skip_ > 0) --turns_to_skip_;
    return now >= retry_at_ + (turns_to_skip_ > 0 ? kLongestWaitForTurns : Duration::zero());
  }

 private:
  static constexpr int kSamples = 12;
  static constexpr double kNegligibleRate = 0.01;
  static constexpr int kFewestTurns = 16;
  static constexpr int kMostTurns = 48;
  static constexpr Duration kShortestPause = std::chrono::milliseconds(4);
  static constexpr int kMostDoublings = 8;
  static constexpr Duration kLongestWaitForTurns = std::chrono::seconds(30);

  void skip_turns() { turns_to_skip_ = failures_in_a_row_ <= 1 ? kFewestTurns : kMostTurns; }

  void add_sample(double sample) {
    samples_ = std::min(samples_ + 1, kSamples);
    failure_rate_ += (sample - failure_rate_) / samples_;
    if (failure_rate_ < kNegligibleRate) failure_rate_ = 0;
  }

  bool has_opened_session_ = false;
  int samples_ = 0;
  double failure_rate_ = 0;
  int failures_in_a_row_ = 0;
  int turns_to_skip_ = 0;
  TimePoint retry_at_;
};

}  // namespace oxcart::rpc
