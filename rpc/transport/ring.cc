#include "transport/ring.h"

#include <algorithm>
#include <cstring>

#include "protocol/frame.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kSize = Segment::kRingBytes;
// Long transfers report their position this often, so that both ends copy at once. Short ones
// leave the reader's position, and its cache line, alone.
constexpr std::size_t kStride = kSize / 4;

bool take_flag(std::atomic<std::uint32_t>& flag) {
  return flag.load() != 0 && flag.exchange(0) != 0;
}

}  // namespace

std::size_t RingWriter::write(std::span<const std::string_view> pieces) {
  const std::uint64_t start = written_;
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const std::size_t at = written_ % kSize;
      const std::size_t count = std::min({piece.size(), room(), kSize - at, kStride});
      if (count == 0) break;
      std::memcpy(ring_ + at, piece.data(), count);
      piece.remove_prefix(count);
      written_ += count;
      if (count == kStride) control_.written.store(written_);
    }
    if (!piece.empty()) break;
  }
  if (written_ != start) control_.written.store(written_);
  return written_ - start;
}

std::size_t RingWriter::room() {
  const auto refresh = [this] {
    const std::uint64_t read = control_.read.load();
    if (read < read_ || read > written_) throw ProtocolError("the ring's read position is corrupt");
    read_ = read;
  };
  if (written_ - read_ == kSize) refresh();
  if (written_ - read_ == kSize) {
    control_.writer_blocked.store(1);
    refresh();  // The reader may have made room before it could see the flag.
  }
  return kSize - (written_ - read_);
}

bool RingWriter::take_wake_request() { return take_flag(control_.reader_asleep); }

std::optional<std::uint64_t> RingWriter::taken() const {
  const std::uint64_t taken = control_.taken.load();
  return taken != 0 ? std::optional(taken - 1) : std::nullopt;
}

std::size_t RingReader::read(std::span<char> into) {
  if (written_ == read_) {
    written_ = control_.written.load();
    if (written_ - read_ > kSize) throw ProtocolError("the ring's write position is corrupt");
  }
  const std::size_t at = read_ % kSize;
  const std::size_t count = std::min({into.size(), written_ - read_, kSize - at, kStride});
  std::memcpy(into.data(), ring_ + at, count);
  read_ += count;
  control_.taken.store(read_ + 1, std::memory_order_release);
  return count;
}

bool RingReader::report_room() {
  if (read_ - reported_ < kStride) return false;
  control_.read.store(reported_ = read_);
  return take_flag(control_.writer_blocked);
}

bool RingReader::arm() {
  control_.reader_asleep.store(1);
  return written_ == read_ && control_.written.load() == read_;
}

}  // namespace oxcart::rpc
