#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "oxcart/rpc/clock.h"

namespace oxcart {

/// A value of up to this size costs little more to send than the news of it.
inline constexpr std::size_t kSmallValueBytes = 256 << 10;

/// Decides whether a subscriber should fetch new values, from how its own are read. It does no I/O.
class Demand {
 public:
  static constexpr rpc::Duration kShortestQuiet = std::chrono::milliseconds(250);

  explicit Demand(rpc::TimePoint now) : last_read_(now) {}

  void on_read_begun(rpc::TimePoint now) {
    if (readers_++ == 0) longest_gap_ = std::max(longest_gap_, now - last_read_);
  }
  void on_read_ended(rpc::TimePoint now) {
    --readers_;
    last_read_ = now;
    has_unread_ = false;
    quiet_ = kShortestQuiet;
  }
  void on_fetched(std::size_t bytes, rpc::TimePoint now) {
    if (!wants_each(now)) quiet_ *= 2;
    has_unread_ = bytes > kSmallValueBytes;
  }

  /// A reader that comes at intervals, however long, finds the newest value each time.
  bool wants_each(rpc::TimePoint now) const {
    return readers_ > 0 || !has_unread_ || now - last_read_ < 2 * longest_gap_;
  }
  /// Otherwise it wants only a value that stays the newest for this long, as a last one does.
  rpc::Duration quiet() const { return quiet_; }

 private:
  int readers_ = 0;
  bool has_unread_ = false;
  rpc::TimePoint last_read_;
  rpc::Duration longest_gap_{};
  rpc::Duration quiet_ = kShortestQuiet;
};

}  // namespace oxcart
