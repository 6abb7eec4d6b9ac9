#include "protocol/failure_detector.h"

#include <algorithm>
#include <utility>

namespace oxcart::rpc {

FailureDetector::FailureDetector(Duration dead_after, TimePoint now)
    : dead_after_(dead_after), last_heard_(now), next_beat_(beat_after(now)), last_progress_(now) {}

void FailureDetector::on_attached(TimePoint now) {
  last_heard_ = last_progress_ = now;
  grace_end_ = kNever;
  redial_ = Redial::kNone;
  found_missing_ = false;
}

void FailureDetector::on_cut(TimePoint now) { grace_end_ = now + kGrace; }

// Beats fall on a grid, so that all the links of a peer share one wake-up.
TimePoint FailureDetector::beat_after(TimePoint now) const {
  return now - now.time_since_epoch() % interval() + interval();
}

bool FailureDetector::take_beat(TimePoint now) {
  if (now < next_beat_) return false;
  // Time for which this process itself stood still is no silence of the other's.
  if (const Duration late = now - next_beat_; late > interval()) {
    last_heard_ = std::min(now, last_heard_ + late + interval());
    last_progress_ = now;
  }
  next_beat_ = beat_after(now);
  return true;
}

FailureDetector::Finding FailureDetector::examine(TimePoint now, std::uint64_t progress,
                                                  bool is_waiting) {
  if (std::exchange(progress_, progress) != progress || !is_waiting) last_progress_ = now;
  if (now >= after(last_heard_, dead_after_)) return Finding::kSilent;
  if ((now - last_progress_) / kStallFactor >= dead_after_) return Finding::kStalled;
  if (now < grace_end_) return Finding::kAlive;
  if (redial_ == Redial::kRefused) return Finding::kGone;
  if (redial_ == Redial::kNone && !std::exchange(found_missing_, true)) return Finding::kMissing;
  return Finding::kAlive;
}

TimePoint FailureDetector::next_due(TimePoint now) const {
  TimePoint due = std::min(next_beat_, after(last_heard_, dead_after_));
  for (const TimePoint time : {doubt_time(), grace_end_}) {
    if (time > now) due = std::min(due, time);
  }
  return due;
}

}  // namespace oxcart::rpc
