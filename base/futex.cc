#include "oxcart/base/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace oxcart {
namespace {

int in_scope(int operation, FutexScope scope) {
  return scope == FutexScope::kThisProcess ? operation | FUTEX_PRIVATE_FLAG : operation;
}

}  // namespace

// This form of the wait takes a time on the monotonic clock, which is `Clock`.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, TimePoint until,
                FutexScope scope) {
  const timespec deadline = to_timespec(std::max(until.time_since_epoch(), Duration::zero()));
  syscall(SYS_futex, &word, in_scope(FUTEX_WAIT_BITSET, scope), expected,
          until == kNever ? nullptr : &deadline, nullptr, FUTEX_BITSET_MATCH_ANY);
}

void futex_wake(std::atomic<std::uint32_t>& word, int count, FutexScope scope) {
  syscall(SYS_futex, &word, in_scope(FUTEX_WAKE, scope), count);
}

timespec to_timespec(Duration duration) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(duration);
  return {.tv_sec = seconds.count(), .tv_nsec = (duration - seconds).count()};
}

}  // namespace oxcart
