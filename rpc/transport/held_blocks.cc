#include "transport/held_blocks.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <iterator>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "os/memory.h"

namespace oxcart::rpc {
namespace {

std::size_t page_below(std::size_t offset) { return offset - offset % getpagesize(); }
std::size_t page_above(std::size_t offset) { return round_up(offset, getpagesize()); }

}  // namespace

// Process-wide, as fork handlers are. Never destroyed, because threads may outlive `main`.
class HeldBlocks::Registry {
 public:
  static Registry& get() {
    static auto* const instance = new Registry;
    return *instance;
  }

  void add(HeldBlocks* blocks) {
    const std::scoped_lock lock(mutex_);
    all_.insert(blocks);
  }

  void remove(HeldBlocks* blocks) {
    const std::scoped_lock lock(mutex_);
    all_.erase(blocks);
  }

 private:
  Registry() {
    pthread_atfork([] { get().before_fork(); },
                   [] { get().after_fork(&HeldBlocks::drop_copy_in_parent); },
                   [] { get().after_fork(&HeldBlocks::use_copy_in_child); });
  }

  void before_fork() {
    mutex_.lock();
    for (HeldBlocks* blocks : all_) {
      blocks->mutex_.lock();
      blocks->copy_before_fork();
    }
  }

  void after_fork(void (HeldBlocks::*finish)()) {
    for (HeldBlocks* blocks : all_) {
      (blocks->*finish)();
      blocks->mutex_.unlock();
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::unordered_set<HeldBlocks*> all_;
};

HeldBlocks::HeldBlocks(std::shared_ptr<Segment> segment) : segment_(std::move(segment)) {
  Registry::get().add(this);
}

HeldBlocks::~HeldBlocks() { Registry::get().remove(this); }

Block HeldBlocks::adopt(const BlockEntry& entry) {
  constexpr std::uint64_t kPrefix = Segment::kPrefixBytes;
  const std::uint64_t offset = entry.arena_offset;
  if (offset < Segment::kArenaOffset + kPrefix || offset % kPrefix != 0 ||
      offset > segment_->size() || entry.size > segment_->size() - offset) {
    throw ProtocolError("a block lies outside the arena");
  }
  std::unique_lock lock(mutex_);
  const auto block = held_.emplace(offset - kPrefix, offset + entry.size);
  lock.unlock();
  auto give_back = [self = shared_from_this(), block](const char*) { self->release(block); };
  return {std::shared_ptr<char>(segment_->data() + offset, std::move(give_back)), entry.size};
}

void HeldBlocks::release(Spans::const_iterator block) {
  std::unique_lock lock(mutex_);
  const auto [start, end] = *block;
  const auto next = held_.erase(block);
  if (state_ == State::kLinked) {
    // Under the lock, or it could touch a page that `end_link` has given back.
    return_to_writer(start);
    return;
  }
  const Pages gap = state_ == State::kEndedButKept ? pages_within(start, end) : gap_before(next);
  // A child drops only its own pages: the parent may still be using the shared ones.
  const int advice = state_ == State::kInherited ? MADV_DONTNEED : MADV_REMOVE;
  lock.unlock();
  if (gap.size > 0) madvise(gap.data, gap.size, advice);
}

void HeldBlocks::return_to_writer(std::uint64_t start) const {
  std::atomic<std::uint64_t>& top = segment_->control().released;
  std::uint64_t next = top.load();
  do {
    segment_->next_released(start).store(next, std::memory_order_relaxed);
  } while (!top.compare_exchange_weak(next, start));
}

void HeldBlocks::end_link() {
  const std::scoped_lock lock(mutex_);
  if (state_ != State::kLinked) return;
  state_ = segment_->decide(Remains::kFreedByReader) ? State::kEnded : State::kEndedButKept;
  if (state_ != State::kEnded) return;
  for (auto block = held_.begin();; ++block) {
    if (const Pages gap = gap_before(block); gap.size > 0) madvise(gap.data, gap.size, MADV_REMOVE);
    if (block == held_.end()) return;
  }
}

// The whole pages between `block` and the one before it, or the arena's edges.
HeldBlocks::Pages HeldBlocks::gap_before(Spans::const_iterator block) const {
  return pages_within(block == held_.begin() ? Segment::kArenaOffset : std::prev(block)->second,
                      block == held_.end() ? page_above(segment_->size()) : block->first);
}

HeldBlocks::Pages HeldBlocks::pages_within(std::size_t start, std::size_t end) const {
  start = page_above(start);
  end = page_below(end);
  return start < end ? Pages{segment_->data() + start, end - start} : Pages{};
}

// The child cannot make the copy: by the time it runs, the parent may have changed or released a
// block. One sparse mapping serves all the blocks, since a process may have only so many.
void HeldBlocks::copy_before_fork() {
  original_ = {};
  copy_ = nullptr;
  if (held_.empty() || state_ == State::kInherited) return;
  const std::size_t first = page_below(held_.begin()->first);
  std::uint64_t last = 0;
  for (const auto& [start, end] : held_) last = std::max(last, end);
  original_ = {segment_->data() + first, page_above(last) - first};
  void* const copy = mmap(nullptr, original_.size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (copy == MAP_FAILED) return;
  copy_ = copy;
  for (const auto& [start, end] : held_) {
    std::memcpy(static_cast<char*>(copy) + (start - first), segment_->data() + start, end - start);
  }
}

void HeldBlocks::drop_copy_in_parent() {
  if (copy_ != nullptr) munmap(copy_, original_.size);
}

void HeldBlocks::use_copy_in_child() {
  state_ = State::kInherited;
  const auto [data, size] = original_;
  if (size == 0) return;
  if (copy_ != nullptr && mremap(copy_, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data) == data) {
    return;
  }
  // A handler cannot fail the fork, and the child may never look. If it does, a fault is better
  // than wrong values in either process.
  mprotect(data, size, PROT_NONE);
  constexpr std::string_view kWarning =
      "oxcart: there was no memory to copy received tensors for a forked child, which will crash "
      "if it touches them\n";
  [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, kWarning.data(), kWarning.size());
}

}  // namespace oxcart::rpc
