#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "os/child_copy.h"
#include "os/fork_hook.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/clock.h"
#include "protocol/frame.h"
#include "transport/segment.h"

namespace oxcart::rpc {

/// The writer's side of the memory in which large blocks are handed over. All its bookkeeping is
/// private: the reader only pushes the offsets that it has finished with onto a stack.
/// Any thread may call it.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr Duration kTrimEvery = std::chrono::seconds(5);

  explicit Arena(std::shared_ptr<Segment> segment);

  /// Copies `bytes` in. Null when there is no room, or no memory to back it.
  std::shared_ptr<Placement> place(std::string_view bytes);

  /// A place for the caller to fill, which outlives the link. It is null if there is no room. A
  /// forked child gets a private copy.
  Block reserve(std::size_t size);
  /// Null unless `data` is from this arena's `reserve`.
  std::shared_ptr<Placement> placement_of(const std::shared_ptr<char>& data) const;

  /// Gives the system back some of the memory that has not been needed lately. Returns how soon to
  /// call it again, which is `Duration::max()` if none is held.
  Duration trim();

 private:
  struct Reservation;

  bool is_inherited() const { return generation_ != fork_generation(); }
  void copy_reserved_for_child() OXCART_REQUIRES(reserved_mutex_);
  std::shared_ptr<Placement> make_room(std::size_t bytes);
  std::uint64_t allocate(std::uint64_t bytes);
  bool back(std::uint64_t start, std::uint64_t end);
  bool release(std::uint64_t start) OXCART_REQUIRES(mutex_);
  void collect() OXCART_REQUIRES(mutex_);
  void remove_gap(std::map<std::uint64_t, std::uint64_t>::iterator gap) OXCART_REQUIRES(mutex_);
  void add_gap(std::uint64_t start, std::uint64_t bytes) OXCART_REQUIRES(mutex_);

  const std::shared_ptr<Segment> segment_;
  const std::uint32_t generation_ = fork_generation();

  Mutex mutex_;
  std::unordered_map<std::uint64_t, std::uint64_t> live_
      OXCART_GUARDED_BY(mutex_);  // Start to size.
  std::map<std::uint64_t, std::uint64_t> gaps_
      OXCART_GUARDED_BY(mutex_);  // Start to size, for the holes below `top_`.
  std::set<std::pair<std::uint64_t, std::uint64_t>> gaps_by_size_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t top_ OXCART_GUARDED_BY(mutex_) = Segment::kArenaOffset;
  std::uint64_t recent_top_ OXCART_GUARDED_BY(mutex_) = Segment::kArenaOffset;
  std::uint64_t touched_ OXCART_GUARDED_BY(mutex_) =
      Segment::kArenaOffset;  // No memory is reserved from here on.
  std::uint64_t backed_ OXCART_GUARDED_BY(mutex_) =
      Segment::kArenaOffset;  // All memory is reserved up to here.

  Mutex reserved_mutex_;
  std::multimap<std::uint64_t, std::uint64_t> reserved_
      OXCART_GUARDED_BY(reserved_mutex_);  // Offset to size.
  ChildCopy child_copy_ OXCART_GUARDED_BY(reserved_mutex_);
  ForkHook fork_hook_;
};

}  // namespace oxcart::rpc
