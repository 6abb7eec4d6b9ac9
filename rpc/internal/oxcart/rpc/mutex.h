#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace oxcart::rpc {

/// For the locks that every call takes. Uncontended, it is a few inline instructions, where
/// `std::mutex` is fifty.
class InlineMutex {
 public:
  void lock() {
    if (!try_lock()) wait_and_lock();
  }
  bool try_lock() {
    std::uint32_t expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire,
                                          std::memory_order_relaxed);
  }
  void unlock() {
    if (state_.exchange(kFree, std::memory_order_release) == kAwaited) wake(state_);
  }

 private:
  static constexpr std::uint32_t kFree = 0;
  static constexpr std::uint32_t kHeld = 1;
  static constexpr std::uint32_t kAwaited = 2;

  void wait_and_lock();
  /// It uses only the address, since the next owner may have destroyed the mutex.
  static void wake(std::atomic<std::uint32_t>& state);

  std::atomic<std::uint32_t> state_{kFree};
};

#ifdef __SANITIZE_THREAD__
using Mutex = std::mutex;  // The sanitizer checks the order of only the locks that it knows.
#else
using Mutex = InlineMutex;
#endif

}  // namespace oxcart::rpc
