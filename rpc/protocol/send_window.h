#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// How many bytes may be unacknowledged before messages wait.
///
/// TCP lets tens of megabytes pile up in the kernel of a slow reader, and a small call would queue
/// behind them. So this allows what the link has lately carried in twice its shortest round trip,
/// which lets it double, and a little more.
class SendWindow {
 public:
  static constexpr std::uint64_t kSmallest = 2 << 20;
  static constexpr std::uint64_t kLargest = 64 << 20;

  std::uint64_t bytes() const { return bytes_; }

  /// The stream has just grown to `position`.
  void on_sent(std::uint64_t position, std::uint64_t unacknowledged, TimePoint now) {
    if (!probe_) probe_ = {position, unacknowledged, now};
  }

  void on_acknowledged(std::uint64_t position, TimePoint now) {
    if (!probe_ || position < probe_->position) return;
    const Duration took = std::max(now - probe_->sent_at, Duration(1));
    shortest_ = std::min(shortest_, took);
    // Less than this says nothing of the rate, and may be acknowledged at leisure.
    if (probe_->unacknowledged >= kSmallest / 2) {
      const double rate = static_cast<double>(probe_->unacknowledged) / in_seconds(took);
      bytes_ = static_cast<std::uint64_t>(
          std::clamp<double>(rate * in_seconds(2 * shortest_ + kSlack), kSmallest, kLargest));
    }
    probe_.reset();
  }

 private:
  static constexpr Duration kSlack = std::chrono::milliseconds(1);

  struct Probe {
    std::uint64_t position;
    std::uint64_t unacknowledged;
    TimePoint sent_at;
  };

  std::uint64_t bytes_ = kSmallest;
  Duration shortest_ = Duration::max();
  std::optional<Probe> probe_;
};

}  // namespace oxcart::rpc
