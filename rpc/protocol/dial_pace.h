#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// How soon a dialler tries again, and how long it gives a try.
class DialPace {
 public:
  /// A new try then gets through sooner than the kernel's own, which slow down.
  static constexpr Duration kConnectWithin = std::chrono::seconds(3);

  /// A handshake that stands still must leave time for another before the stream is given up.
  static Duration resume_within(Duration dead_after) {
    return std::max<Duration>(dead_after / 4, std::chrono::seconds(1));
  }

  /// Links that end as soon as they are made are dialled again at a falling rate.
  void on_link_lost(bool may_resume, Duration lasted) {
    const bool was_sound = may_resume || lasted > std::chrono::seconds(1);
    backoff_ = was_sound ? kFirst : std::min(backoff_, kLongest);
  }
  /// A refusal costs both ends a handshake, and its cause does not pass at once. One that `took`
  /// long has queued behind others, so many refused diallers slow each other down.
  void on_refused(Duration took) {
    backoff_ =
        std::clamp(kRestPerRefusal * took, std::max(backoff_, kAfterRefusal), kLongestAfterRefusal);
  }
  Duration next_wait(bool may_resume) {
    return std::exchange(backoff_,
                         std::min(backoff_ * 3 / 2, may_resume ? kLongestToResume : kLongest));
  }

 private:
  static constexpr Duration kFirst = std::chrono::milliseconds(2);
  static constexpr Duration kAfterRefusal = std::chrono::milliseconds(200);
  static constexpr int kRestPerRefusal = 10;
  static constexpr Duration kLongestAfterRefusal = std::chrono::seconds(10);
  static constexpr Duration kLongest = std::chrono::milliseconds(500);
  // The other end may be counting `FailureDetector::kGrace`.
  static constexpr Duration kLongestToResume = std::chrono::milliseconds(50);

  Duration backoff_ = kFirst;
};

}  // namespace oxcart::rpc
