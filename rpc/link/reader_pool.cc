#include "link/reader_pool.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "oxcart/base/cores.h"
#include "oxcart/base/futex.h"

namespace oxcart::rpc {
namespace {

// Less work than this would be over before a helper had woken.
constexpr Duration kWorthAHelper = std::chrono::microseconds(50);

// The other half of the cores is for the handlers. All readers queue calls under one lock, which
// leaves little to gain from many.
std::size_t readers_for_cores() { return std::clamp<std::int64_t>(usable_cores() / 2, 1, 8); }

// A helper that wakes after the pass has ended finds no index left, and so never uses `read`.
struct SharedReads {
  // Returns how many this thread made.
  std::uint32_t take_part() {
    std::uint32_t made = 0;
    for (std::size_t index = next++; index < count; index = next++, ++made) read(index);
    unfinished -= made;
    return made;
  }

  const std::size_t count;
  const FunctionRef<void(std::size_t)> read;
  std::atomic<std::size_t> next{0};
  std::atomic<std::uint32_t> unfinished{static_cast<std::uint32_t>(count)};
};

}  // namespace

ReaderPool::ReaderPool(std::size_t readers)
    : most_helpers_((readers > 0 ? readers : readers_for_cores()) - 1),
      follows_load_(readers == 0) {}

void ReaderPool::for_each(std::size_t count, FunctionRef<void(std::size_t)> read) {
  if (count == 1) read(0);
  if (count <= 1) return;
  std::size_t wanted = std::min(most_helpers_, count - 1);
  if (follows_load_) wanted = std::min(wanted, (count - 1) * last_read_ / kWorthAHelper);

  const auto reads = std::make_shared<SharedReads>(count, read);
  try {
    while (helpers_.size() < wanted) helpers_.emplace_back("oxcart-reader");
    for (std::size_t i = 0; i < wanted; ++i) {
      helpers_[i].post([reads] {
        if (reads->take_part() > 0) futex_wake(reads->unfinished, 1);
      });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The system has refused a thread, so the others read more.
  }
  const TimePoint start = Clock::now();
  const std::uint32_t made = reads->take_part();
  const TimePoint end = Clock::now();
  if (made > 0) last_read_ = (end - start) / made;
  while (const std::uint32_t unfinished = reads->unfinished.load()) {
    if (Clock::now() - end > kWorthAHelper) futex_wait(reads->unfinished, unfinished, kNever);
  }
}

}  // namespace oxcart::rpc
