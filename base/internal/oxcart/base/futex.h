#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>

#include "oxcart/base/clock.h"

namespace oxcart {

/// Who may wait on a word. Its waiters and wakers must agree.
enum class FutexScope : std::uint8_t { kThisProcess, kSharedMemory };

/// Sleeps while `word` holds `expected`. It may return early.
void futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, TimePoint until,
                FutexScope scope = FutexScope::kThisProcess);
void futex_wake(std::atomic<std::uint32_t>& word, int count,
                FutexScope scope = FutexScope::kThisProcess);

/// A duration as system calls take it. It must not be negative.
timespec to_timespec(Duration duration);

}  // namespace oxcart
