#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "transport/segment.h"

// A byte stream through a segment. An end that is about to sleep raises a flag, and the other end
// owes it one wake-up for each raising. Positions that make no sense throw `ProtocolError`.

namespace oxcart::rpc {

class RingWriter {
 public:
  explicit RingWriter(const Segment& segment)
      : control_(segment.control()), ring_(segment.ring()) {}

  /// Returns how many bytes fitted. After a short write, the reader reports new room.
  std::size_t write(std::span<const std::string_view> pieces);
  /// Whether the reader must be woken for what was written. True once per sleep.
  bool take_wake_request();
  /// How many bytes the reader has taken, if it says.
  std::optional<std::uint64_t> taken() const;

 private:
  std::size_t room();

  SegmentControl& control_;
  char* ring_;
  std::uint64_t written_ = 0;
  std::uint64_t read_ = 0;  // As last seen. It is fetched again only when the ring looks full.
};

class RingReader {
 public:
  explicit RingReader(const Segment& segment) : control_(segment.control()), ring_(segment.ring()) {
    control_.taken = 1;
  }

  bool has_input() const {
    // The next bytes then cross from the writer's core beside its position, and not after it.
    __builtin_prefetch(ring_ + read_ % Segment::kRingBytes);
    __builtin_prefetch(ring_ + (read_ + kCacheLine) % Segment::kRingBytes);
    return written_ != read_ || control_.written.load(std::memory_order_relaxed) != read_;
  }
  std::size_t read(std::span<char> into);
  /// Gives the room that reading made back to the writer, and says whether it must be woken.
  bool report_room();
  /// Asks to be woken by the next write. Returns false if there is input already.
  bool arm();
  void disarm() { control_.reader_asleep.store(0); }

 private:
  static constexpr std::size_t kCacheLine = 64;

  SegmentControl& control_;
  const char* ring_;
  std::uint64_t read_ = 0;
  std::uint64_t reported_ = 0;
  std::uint64_t written_ = 0;  // As last seen.
};

}  // namespace oxcart::rpc
