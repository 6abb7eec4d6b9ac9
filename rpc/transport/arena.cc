#include "transport/arena.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <tuple>
#include <utility>

#include "os/memory.h"
#include "oxcart/base/fd.h"

namespace oxcart::rpc {
namespace {

constexpr std::uint64_t kUnit = 4096;
// Reserving or freeing memory holds up all other placements, so it is done in steps.
constexpr std::uint64_t kStepBytes = 4 << 20;

}  // namespace

// The deleter of a reserved block.
struct Arena::Reservation {
  void operator()(const char* /*data*/) {
    if (arena->is_inherited()) {
      // In a forked child, the arena's lock may be held by a thread that is not there.
      std::ignore = new std::shared_ptr<Placement>(std::move(placement));
      return;
    }
    Lock lock(arena->reserved_mutex_);
    arena->reserved_.erase(entry);
    lock.unlock();
    placement.reset();
  }

  Arena* arena;  // The placement keeps it alive.
  std::shared_ptr<Placement> placement;
  decltype(reserved_)::const_iterator entry;
};

Arena::Arena(std::shared_ptr<Segment> segment)
    : segment_(std::move(segment)),
      fork_hook_(
          reserved_mutex_,
          {.before = [this]() OXCART_REQUIRES(reserved_mutex_) { copy_reserved_for_child(); },
           .in_parent = [this]() OXCART_REQUIRES(reserved_mutex_) { child_copy_.drop_in_parent(); },
           .in_child = [this]() OXCART_REQUIRES(reserved_mutex_) { child_copy_.use_in_child(); }}) {
}

// They must stay shared here, since that is how they reach the reader.
void Arena::copy_reserved_for_child() {
  if (reserved_.empty() || is_inherited()) return;
  const std::size_t first = page_below(reserved_.begin()->first);
  const std::size_t last = page_above(reserved_.rbegin()->first + reserved_.rbegin()->second);
  if (!child_copy_.begin({segment_->data() + first, last - first})) return;
  for (const auto& [offset, size] : reserved_) child_copy_.add({segment_->data() + offset, size});
}

std::shared_ptr<Placement> Arena::place(std::string_view bytes) {
  std::shared_ptr<Placement> placement = make_room(bytes.size());
  if (!placement) return nullptr;
  copy_bytes(bytes, segment_->data() + placement->offset);
  // The reader orders this copy before the block's next use, but through another mapping, where the
  // thread sanitizer cannot follow. This tells it the same, through `collect`.
  segment_->next_released(placement->offset - Segment::kPrefixBytes)
      .store(kNotInArena, std::memory_order_release);
  return placement;
}

Block Arena::reserve(std::size_t size) {
  if (size > segment_->size() || !segment_->decide(ArenaCleanup::kKeptByWriter)) return {};
  std::shared_ptr<Placement> placement = make_room(size);
  if (!placement) return {};
  char* const data = segment_->data() + placement->offset;
  Lock lock(reserved_mutex_);
  const auto entry = reserved_.emplace(placement->offset, size);
  lock.unlock();
  return {{data, Reservation{this, std::move(placement), entry}}, size};
}

std::shared_ptr<Placement> Arena::placement_of(const std::shared_ptr<char>& data) const {
  const auto* const reservation = std::get_deleter<Reservation>(data);
  return reservation != nullptr && reservation->arena == this ? reservation->placement : nullptr;
}

std::shared_ptr<Placement> Arena::make_room(std::size_t bytes) {
  const std::uint64_t size = round_up(Segment::kPrefixBytes + bytes, kUnit);
  const std::uint64_t start = allocate(size);
  if (start == kNotInArena) return nullptr;
  const auto release_unless_sent = [self = shared_from_this(), start](const Placement* placement) {
    if (!placement->sent) {
      const Lock lock(self->mutex_);
      self->release(start);
    }
    delete placement;
  };
  std::shared_ptr<Placement> placement(new Placement{start + Segment::kPrefixBytes},
                                       release_unless_sent);
  return back(start, start + size) ? placement : nullptr;
}

std::uint64_t Arena::allocate(std::uint64_t bytes) {
  const Lock lock(mutex_);
  collect();
  std::uint64_t start = top_;
  if (const auto fit = gaps_by_size_.lower_bound({bytes, 0}); fit != gaps_by_size_.end()) {
    const std::uint64_t spare = fit->first - bytes;
    start = fit->second;
    remove_gap(gaps_.find(start));
    if (spare > 0) add_gap(start + bytes, spare);
  } else {
    if (bytes > segment_->size() - top_) return kNotInArena;
    top_ += bytes;
    touched_ = std::max(touched_, top_);
    recent_top_ = std::max(recent_top_, top_);
  }
  live_.emplace(start, bytes);
  return start;
}

bool Arena::back(std::uint64_t start, std::uint64_t end) {
  Lock lock(mutex_);
  for (std::uint64_t at = std::max(start, backed_); at < end; at += kStepBytes) {
    const std::uint64_t step = std::min(kStepBytes, end - at);
    lock.unlock();
    if (!segment_->reserve(at, step)) return false;
    lock.lock();
    if (at <= backed_) backed_ = std::max(backed_, at + step);
  }
  return true;
}

// A corrupt stack ends at the first offset that is not live, so it can neither loop nor stray.
void Arena::collect() {
  std::uint64_t start = segment_->control().released.exchange(kNotInArena);
  while (release(start)) start = segment_->next_released(start).load(std::memory_order_acquire);
}

bool Arena::release(std::uint64_t start) {
  const auto block = live_.extract(start);
  if (!block) return false;
  std::uint64_t end = start + block.mapped();
  if (const auto after = gaps_.find(end); after != gaps_.end()) {
    end += after->second;
    remove_gap(after);
  }
  if (const auto after = gaps_.lower_bound(start); after != gaps_.begin()) {
    const auto before = std::prev(after);
    if (before->first + before->second == start) {
      start = before->first;
      remove_gap(before);
    }
  }
  if (end == top_) {
    top_ = start;
  } else {
    add_gap(start, end - start);
  }
  return true;
}

void Arena::remove_gap(std::map<std::uint64_t, std::uint64_t>::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

void Arena::add_gap(std::uint64_t start, std::uint64_t bytes) {
  gaps_.emplace(start, bytes);
  gaps_by_size_.emplace(bytes, start);
}

Duration Arena::trim() {
  const Lock lock(mutex_);
  collect();
  if (touched_ > recent_top_) {
    const std::uint64_t bytes = std::min(touched_ - recent_top_, 4 * kStepBytes);
    touched_ -= bytes;
    backed_ = std::min(backed_, touched_);
    segment_->discard(touched_, bytes);
    if (touched_ > recent_top_) return Duration::zero();
  }
  recent_top_ = top_;
  return touched_ > Segment::kArenaOffset ? kTrimEvery : Duration::max();
}

}  // namespace oxcart::rpc
