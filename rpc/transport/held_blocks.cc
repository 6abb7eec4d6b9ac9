#include "transport/held_blocks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <string_view>
#include <utility>

#include "os/memory.h"

namespace oxcart::rpc {

std::span<char> HeldBlocks::View::at(Range range) const {
  const std::size_t start = std::max(range.start, offset);
  const std::size_t end = std::min(range.end, offset + mapping.pages().size());
  return start < end ? mapping.pages().subspan(start - offset, end - start) : std::span<char>();
}

void HeldBlocks::View::shrink_to(Range pages) {
  mapping.shrink_to(at(pages));
  offset = pages.start;
}

HeldBlocks::HeldBlocks(std::shared_ptr<Segment> segment)
    : segment_(std::move(segment)),
      fork_hook_(mutex_,
                 {.before = [this]() OXCART_REQUIRES(mutex_) { before_fork(); },
                  .in_parent = [this]() OXCART_REQUIRES(mutex_) { child_copy_.drop_in_parent(); },
                  .in_child = [this]() OXCART_REQUIRES(mutex_) { after_fork_in_child(); }}) {}

Block HeldBlocks::adopt(const BlockEntry& entry) {
  constexpr std::uint64_t kPrefix = Segment::kPrefixBytes;
  const std::uint64_t offset = entry.arena_offset;
  if (offset < Segment::kArenaOffset + kPrefix || offset % kPrefix != 0 ||
      offset > segment_->size() || entry.size > segment_->size() - offset) {
    throw ProtocolError("a block lies outside the arena");
  }
  Lock lock(mutex_);
  if (!view_ && segment_->fd()) {
    Mapping mapping = Mapping::shared(segment_->fd(), 0, segment_->size());
    if (mapping) view_ = std::make_shared<View>(View{std::move(mapping)});
  }
  if (!view_) {
    lock.unlock();
    Block copy = copy_to_block({segment_->data() + offset, entry.size});
    return_to_writer(offset - kPrefix);
    return copy;
  }
  const auto block = held_.emplace(offset - kPrefix, Held{offset + entry.size, view_});
  char* const data = view_->mapping.pages().data() + offset;
  lock.unlock();
  auto give_back = [self = shared_from_this(), block](const char*) { self->release(block); };
  return {std::shared_ptr<char>(data, std::move(give_back)), entry.size};
}

void HeldBlocks::release(Blocks::const_iterator block) {
  Lock lock(mutex_);
  const std::shared_ptr<View> view = block->second.view;
  if (view->kind == View::Kind::kSharedWithChild) return;
  const bool is_private = view->kind == View::Kind::kPrivate;
  const Range range{block->first, block->second.end};
  const auto next = held_.erase(block);
  const State state = state_;
  if (state == State::kLinked) {
    // Under the lock, or it could touch a page that `end_link` has given back. And the writer
    // counts on the memory that it once reserved.
    if (!is_private || segment_->reserve(range.start, range.end - range.start)) {
      return_to_writer(range.start);
    }
    if (!is_private) return;
  }
  const Range gap = gap_before(next);
  lock.unlock();
  if (const std::span<char> own = view->at(gap); is_private && !own.empty()) {
    madvise(own.data(), own.size(), MADV_DONTNEED);
  }
  // A child leaves the shared pages alone: the parent may still be using them.
  if (state == State::kEnded) give_to_system(gap);
  if (state == State::kEndedButKept) give_to_system(pages_within(range));
}

void HeldBlocks::return_to_writer(std::uint64_t start) const {
  std::atomic<std::uint64_t>& top = segment_->control().released;
  std::uint64_t next = top.load();
  do {
    segment_->next_released(start).store(next, std::memory_order_relaxed);
  } while (!top.compare_exchange_weak(next, start));
}

// The copies that a private mapping has made of these pages stay.
void HeldBlocks::give_to_system(Range pages) const {
  if (pages.start >= pages.end) return;
  madvise(segment_->data() + pages.start, pages.end - pages.start, MADV_REMOVE);
}

void HeldBlocks::end_link() {
  const Lock lock(mutex_);
  if (state_ != State::kLinked) return;
  if (const auto [start, end] = pages_in_view(); start < end) {
    replacement_ = {Mapping::copy_on_write(segment_->fd(), start, end - start), start};
  }
  state_ = segment_->decide(ArenaCleanup::kFreedByReader) ? State::kEnded : State::kEndedButKept;
  if (state_ != State::kEnded) return;
  for (auto block = held_.begin();; ++block) {
    give_to_system(gap_before(block));
    if (block == held_.end()) return;
  }
}

// The whole pages between `block` and the one before it, or the arena's edges.
HeldBlocks::Range HeldBlocks::gap_before(Blocks::const_iterator block) const {
  return pages_within(
      {block == held_.begin() ? Segment::kArenaOffset : std::prev(block)->second.end,
       block == held_.end() ? page_above(segment_->size()) : block->first});
}

HeldBlocks::Range HeldBlocks::pages_within(Range range) {
  return {page_above(range.start), page_below(range.end)};
}

template <typename Visit>
void HeldBlocks::for_each_in_view(const Visit& visit) const {
  for (const auto& [start, held] : held_) {
    if (held.view == view_) visit(Range{start, held.end});
  }
}

// From the first block of `view_` to its last.
HeldBlocks::Range HeldBlocks::pages_in_view() const {
  Range pages{segment_->size(), 0};
  for_each_in_view([&pages](Range block) {
    pages = {std::min(pages.start, page_below(block.start)),
             std::max(pages.end, page_above(block.end))};
  });
  return pages;
}

void HeldBlocks::before_fork() {
  if (state_ == State::kInherited) return;
  const Range pages = pages_in_view();
  if (pages.start >= pages.end) return;
  std::size_t bytes = 0;
  for_each_in_view([&bytes](Range block) { bytes += block.end - block.start; });
  const bool is_little = bytes <= kMostCopiedForChild;
  if ((is_little && copy_for_child(pages)) || make_view_private(pages) || copy_for_child(pages)) {
    return;
  }
  // A handler cannot fail the fork. The blocks keep their values, since they are never released.
  std::exchange(view_, nullptr)->kind = View::Kind::kSharedWithChild;
  constexpr std::string_view kWarning =
      "oxcart: there was no memory to give a forked child received tensors of its own, so it and "
      "its parent will see each other's writes to them\n";
  [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, kWarning.data(), kWarning.size());
}

bool HeldBlocks::copy_for_child(Range pages) {
  if (!child_copy_.begin(view_->at(pages))) return false;
  for_each_in_view([this](Range block)
                       OXCART_REQUIRES(mutex_) { child_copy_.add(view_->at(block)); });
  return true;
}

// Other threads may be using the blocks. A copy that then took their place could lose a write, so
// the mapping changes first, and the kernel makes the copies.
bool HeldBlocks::make_view_private(Range pages) {
  if (replacement_.mapping) replacement_.shrink_to(pages);
  const bool is_private =
      state_ == State::kLinked
          ? make_copy_on_write(view_->at(pages), segment_->fd(), pages.start)
          : replacement_.mapping && replacement_.mapping.move_over(view_->at(pages).data());
  if (!is_private) return false;
  view_->shrink_to(pages);
  for_each_in_view([this](Range block) OXCART_REQUIRES(mutex_) {
    constexpr std::size_t kStep = 16 << 20;  // No more than this exists twice.
    for (std::size_t start = block.start; start < block.end;) {
      const std::size_t end = std::min(page_below(start + kStep), block.end);
      detach_from_file(view_->at({page_below(start), page_above(end)}));
      give_to_system(pages_within({start, end}));
      start = end;
    }
  });
  std::exchange(view_, nullptr)->kind = View::Kind::kPrivate;
  return true;
}

void HeldBlocks::after_fork_in_child() {
  state_ = State::kInherited;
  child_copy_.use_in_child();
  if (view_) view_->kind = View::Kind::kPrivate;
}

}  // namespace oxcart::rpc
