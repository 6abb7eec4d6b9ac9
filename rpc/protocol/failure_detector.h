#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Judges from the clock whether the other end of a link is alive.
class FailureDetector {
 public:
  /// A closed connection may mean a death or a cut. Within this time it is taken for a cut.
  static constexpr Duration kGrace = std::chrono::milliseconds(600);
  static constexpr int kBeatsPerDeadAfter = 5;
  /// A peer that sends, but reads nothing, for this many times `dead_after` is stalled.
  static constexpr int kStallFactor = 3;

  /// What this end knows from dialling the other since the last handshake.
  enum class Redial : std::uint8_t { kNone, kTrying, kRefused };

  enum class Finding : std::uint8_t {
    kAlive,
    kMissing,  ///< Its connection closed, it has not come back, and this end cannot dial it.
    kGone,     ///< Its connection closed, and its host says that it listens no more.
    kSilent,
    kStalled,
  };

  FailureDetector(Duration dead_after, TimePoint now);

  void on_attached(TimePoint now);
  /// `now` may be from before this process stood still.
  void on_heard(TimePoint now) { last_heard_ = std::max(last_heard_, now); }
  void on_cut(TimePoint now);
  void on_redial(Redial redial) { redial_ = redial; }

  /// Whether a heartbeat is due. Call it before `examine`.
  bool take_beat(TimePoint now);
  /// `progress` grows as the other end takes bytes, and `is_waiting` says that more wait for it.
  /// `kMissing` is found once per cut.
  Finding examine(TimePoint now, std::uint64_t progress, bool is_waiting);
  /// When `take_beat` or `examine` should next be called.
  TimePoint next_due(TimePoint now) const;

  /// Whether it is time to try another connection, in case this one alone is blocked.
  bool is_in_doubt(TimePoint now) const { return now >= doubt_time(); }
  bool is_in_grace(TimePoint now) const { return now < grace_end_ && grace_end_ != kNever; }

 private:
  Duration interval() const { return dead_after_ / kBeatsPerDeadAfter; }
  TimePoint beat_after(TimePoint now) const;
  TimePoint doubt_time() const { return after(last_heard_, dead_after_ / 2); }

  Duration dead_after_;
  TimePoint last_heard_;
  TimePoint next_beat_;
  TimePoint last_progress_;
  std::uint64_t progress_ = 0;
  TimePoint grace_end_ = kNever;  // It is set while the connection is cut.
  Redial redial_ = Redial::kNone;
  bool found_missing_ = false;
};

}  // namespace oxcart::rpc
