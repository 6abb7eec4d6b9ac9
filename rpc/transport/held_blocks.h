#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "protocol/frame.h"
#include "transport/segment.h"

namespace oxcart::rpc {

/// The reader's side of an arena: the blocks that this process holds views of. They keep it alive.
/// A forked child gets private copies of them, at the same addresses. Any thread may call it.
class HeldBlocks : public std::enable_shared_from_this<HeldBlocks> {
 public:
  explicit HeldBlocks(std::shared_ptr<Segment> segment);
  HeldBlocks(const HeldBlocks&) = delete;
  HeldBlocks& operator=(const HeldBlocks&) = delete;
  ~HeldBlocks();

  /// A view of a block, which goes back to the writer with its last reference.
  /// Throws `ProtocolError` unless the entry lies within the arena.
  Block adopt(const BlockEntry& entry);

  /// Says that nothing more will be adopted. The arena's memory goes back to the system: at once
  /// where no block is held, and the rest as the blocks are released. If the writer keeps blocks
  /// of its own there, only the released ones go before both ends have let go of the segment.
  void end_link();

 private:
  enum class State : std::uint8_t { kLinked, kEnded, kEndedButKept, kInherited };
  /// Start to end, as offsets in the segment. Only a broken writer makes them overlap.
  using Spans = std::multimap<std::uint64_t, std::uint64_t>;
  struct Pages {
    char* data = nullptr;
    std::size_t size = 0;
  };
  class Registry;

  void release(Spans::const_iterator block);
  void return_to_writer(std::uint64_t start) const;
  Pages pages_within(std::size_t start, std::size_t end) const;
  // These need `mutex_`.
  Pages gap_before(Spans::const_iterator block) const;
  void copy_before_fork();
  void drop_copy_in_parent();
  void use_copy_in_child();

  const std::shared_ptr<Segment> segment_;

  std::mutex mutex_;  // A fork holds it throughout.
  Spans held_;
  State state_ = State::kLinked;
  // During a fork: the pages from the first held block to the last, and their copy if there is one.
  Pages original_;
  void* copy_ = nullptr;
};

}  // namespace oxcart::rpc
