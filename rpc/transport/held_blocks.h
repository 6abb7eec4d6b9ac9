#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "os/child_copy.h"
#include "os/fork_hook.h"
#include "oxcart/base/mapping.h"
#include "oxcart/base/mutex.h"
#include "protocol/frame.h"
#include "transport/segment.h"

namespace oxcart::rpc {

/// The reader's side of an arena: the blocks that this process holds. They keep it alive. Any
/// thread may call it.
///
/// A fork would leave them shared with the child. So it first turns them into private memory at the
/// same addresses, which it and later forks treat like any other. Later blocks get a new mapping.
class HeldBlocks : public std::enable_shared_from_this<HeldBlocks> {
 public:
  /// Up to this much is copied for each child instead, which is cheaper than a new mapping.
  static constexpr std::size_t kMostCopiedForChild = 256 << 10;

  explicit HeldBlocks(std::shared_ptr<Segment> segment);

  /// A view of a block, which goes back to the writer with its last reference. It is a copy if the
  /// segment has no descriptor or cannot be mapped again. Throws `ProtocolError` unless the entry
  /// lies within the arena.
  Block adopt(const BlockEntry& entry);

  /// Says that nothing more will be adopted, and that the segment's descriptor is about to close.
  /// The arena's memory goes back to the system: at once where no block is held, and the rest as
  /// the blocks are released. If the writer keeps blocks of its own there, only the released ones
  /// go before both ends have let go of the segment.
  void end_link();

 private:
  enum class State : std::uint8_t { kLinked, kEnded, kEndedButKept, kInherited };

  /// Offsets in the segment.
  struct Range {
    std::size_t start = 0;
    std::size_t end = 0;
  };

  /// A mapping of the segment, from `offset` on.
  struct View {
    enum class Kind : std::uint8_t { kShared, kPrivate, kSharedWithChild };

    /// The part of `range` that is mapped.
    std::span<char> at(Range range) const;
    void shrink_to(Range pages);

    Mapping mapping{};
    std::size_t offset = 0;
    Kind kind = Kind::kShared;
  };

  struct Held {
    std::uint64_t end;
    std::shared_ptr<View> view;
  };
  /// By start. Only a broken writer makes them overlap.
  using Blocks = std::multimap<std::uint64_t, Held>;

  void release(Blocks::const_iterator block);
  void return_to_writer(std::uint64_t start) const;
  void give_to_system(Range pages) const;
  static Range pages_within(Range range);
  Range gap_before(Blocks::const_iterator block) const OXCART_REQUIRES(mutex_);
  template <typename Visit>
  void for_each_in_view(const Visit& visit) const OXCART_REQUIRES(mutex_);
  Range pages_in_view() const OXCART_REQUIRES(mutex_);
  void before_fork() OXCART_REQUIRES(mutex_);
  bool copy_for_child(Range pages) OXCART_REQUIRES(mutex_);
  bool make_view_private(Range pages) OXCART_REQUIRES(mutex_);
  void after_fork_in_child() OXCART_REQUIRES(mutex_);

  const std::shared_ptr<Segment> segment_;

  Mutex mutex_;
  Blocks held_ OXCART_GUARDED_BY(mutex_);
  State state_ OXCART_GUARDED_BY(mutex_) = State::kLinked;
  std::shared_ptr<View> view_
      OXCART_GUARDED_BY(mutex_);  // The one that new blocks get, if there is one.
  View replacement_
      OXCART_GUARDED_BY(mutex_);  // For `view_`. It was mapped while there was still a descriptor.
  ChildCopy child_copy_ OXCART_GUARDED_BY(mutex_);
  ForkHook fork_hook_;
};

}  // namespace oxcart::rpc
