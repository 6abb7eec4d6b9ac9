#pragma once

#include <fmt/format.h>

#include <cstdint>

#include "protocol/frame.h"

namespace oxcart::rpc {

/// Numbers the frames that leave, checks the numbers of those that arrive, and tracks how far
/// each end is known to have read.
class Sequencer {
 public:
  /// So many frames may arrive before an acknowledgement is sent with nothing to carry it.
  static constexpr std::uint64_t kAckEvery = 1024;

  void stamp(FrameHeader& header) {
    if (is_numbered(header)) header.sequence = ++sent_;
    header.ack = reported_ = received_;
  }

  void check(const FrameHeader& header) {
    const std::uint64_t expected = is_numbered(header) ? received_ + 1 : 0;
    if (header.sequence != expected) {
      throw ProtocolError(fmt::format("frame {} came in place of {}", header.sequence, expected));
    }
    if (header.ack < acknowledged_ || header.ack > sent_) {
      throw ProtocolError(
          fmt::format("acknowledgement {} is outside {} to {}", header.ack, acknowledged_, sent_));
    }
    if (is_numbered(header)) ++received_;
    acknowledged_ = header.ack;
  }

  bool owes_ack() const { return received_ - reported_ >= kAckEvery; }
  std::uint64_t acknowledged() const { return acknowledged_; }

 private:
  static bool is_numbered(const FrameHeader& header) { return header.kind < FrameKind::kAck; }

  std::uint64_t sent_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t reported_ = 0;
};

}  // namespace oxcart::rpc
