#pragma once

#include <atomic>
#include <cstdint>

#include "oxcart/base/mutex.h"

namespace oxcart::rpc {

/// A mutex that tells whether a thread waits for it. An owner that takes it again and again would
/// otherwise be back before that thread had woken.
class OXCART_CAPABILITY("mutex") WaiterAwareMutex {
 public:
  void lock() OXCART_ACQUIRE() OXCART_NO_THREAD_SAFETY_ANALYSIS {
    if (mutex_.try_lock()) return;
    ++waiters_;
    mutex_.lock();
    --waiters_;
  }
  /// It also fails while other threads are waiting.
  bool try_lock() OXCART_TRY_ACQUIRE(true) OXCART_NO_THREAD_SAFETY_ANALYSIS {
    return !is_wanted() && mutex_.try_lock();
  }
  void unlock() OXCART_RELEASE() OXCART_NO_THREAD_SAFETY_ANALYSIS { mutex_.unlock(); }
  bool is_wanted() const { return waiters_.load(std::memory_order_relaxed) > 0; }

 private:
  Mutex mutex_;
  std::atomic<std::uint32_t> waiters_{0};
};

}  // namespace oxcart::rpc
