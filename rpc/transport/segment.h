#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "oxcart/base/fd.h"
#include "oxcart/base/mapping.h"

namespace oxcart::rpc {

/// What a reader may do with the rest of the arena once the link has ended. It changes once.
enum class ArenaCleanup : std::uint32_t { kUndecided, kKeptByWriter, kFreedByReader };

/// The first page of a segment. The other process can write to it at any time, so what is read
/// here is checked, and each end keeps its own position in private memory.
struct SegmentControl {
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
  alignas(128) std::atomic<std::uint32_t> reader_asleep;
  std::atomic<std::uint32_t> writer_blocked;
  std::atomic<ArenaCleanup> cleanup;
  /// The top of a stack of arena blocks that the reader has finished with.
  alignas(128) std::atomic<std::uint64_t> released;
  /// The reader's exact position plus 1, for the writer to look at once the reader has gone. It
  /// stays 0 if the reader is of the first release.
  alignas(128) std::atomic<std::uint64_t> taken;
};

/// The shared memory of one direction of a link: control words, a ring and an arena. It is a
/// sealed memfd, so it has no name to leave behind and cannot shrink under its reader.
class Segment {
 public:
  static constexpr std::size_t kRingOffset = 4096;
  static constexpr std::size_t kRingBytes = 256 << 10;
  static constexpr std::size_t kArenaOffset = kRingOffset + kRingBytes;
  /// What precedes each block in the arena.
  static constexpr std::size_t kPrefixBytes = 64;

  /// For the writer. Throws `std::system_error`.
  static std::shared_ptr<Segment> create(std::uint64_t arena_bytes);
  /// For the reader. Throws `ProtocolError` if `fd` is not a segment with at most that arena.
  static std::shared_ptr<Segment> map(const Fd& fd, std::uint64_t max_arena_bytes);

  Segment(const Fd& fd, std::size_t size);

  char* data() const { return mapping_.pages().data(); }
  std::size_t size() const { return size_; }
  SegmentControl& control() const { return *reinterpret_cast<SegmentControl*>(data()); }
  /// Returns false if the other end has decided otherwise.
  bool decide(ArenaCleanup cleanup) const {
    ArenaCleanup found = ArenaCleanup::kUndecided;
    return control().cleanup.compare_exchange_strong(found, cleanup) || found == cleanup;
  }
  char* ring() const { return data() + kRingOffset; }
  /// The first word of the prefix at `start`, which links its block into the released ones.
  std::atomic_ref<std::uint64_t> next_released(std::uint64_t start) const {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(data() + start));
  }

  /// A reader has none when descriptors are short.
  const Fd& fd() const { return fd_; }
  /// For the end of the link, which blocks may outlive.
  void close_fd() { fd_ = {}; }
  // These two need the descriptor.
  /// See `reserve_pages`.
  bool reserve(std::size_t offset, std::size_t bytes) const;
  void discard(std::size_t offset, std::size_t bytes) const;

 private:
  Mapping mapping_;
  std::size_t size_;
  Fd fd_;
};

}  // namespace oxcart::rpc
