#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>

#include "oxcart/base/clock.h"
#include "oxcart/base/thread_annotations.h"

// ThreadSanitizer checks the order of only the locks that it is told about.
#if defined(__SANITIZE_THREAD__)
#define OXCART_TELL_SANITIZER(call) call
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define OXCART_TELL_SANITIZER(call) call
#endif
#endif
#ifdef OXCART_TELL_SANITIZER
#include <sanitizer/tsan_interface.h>
#else
#define OXCART_TELL_SANITIZER(call)
#endif

namespace oxcart {

/// The library's mutex. Uncontended, it is a few inline instructions, where `std::mutex` is fifty.
class OXCART_CAPABILITY("mutex") Mutex {
 public:
  Mutex() = default;
  Mutex(const Mutex&) = delete;
  Mutex& operator=(const Mutex&) = delete;
  OXCART_TELL_SANITIZER(~Mutex() { __tsan_mutex_destroy(this, 0); })

  void lock() OXCART_ACQUIRE() {
    OXCART_TELL_SANITIZER(__tsan_mutex_pre_lock(this, 0));
    if (!take_if_free()) wait_and_take();
    OXCART_TELL_SANITIZER(__tsan_mutex_post_lock(this, 0, 0));
  }
  bool try_lock() OXCART_TRY_ACQUIRE(true) {
    OXCART_TELL_SANITIZER(__tsan_mutex_pre_lock(this, __tsan_mutex_try_lock));
    const bool is_taken = take_if_free();
    OXCART_TELL_SANITIZER(__tsan_mutex_post_lock(
        this, __tsan_mutex_try_lock | (is_taken ? 0 : __tsan_mutex_try_lock_failed), 0));
    return is_taken;
  }
  void unlock() OXCART_RELEASE() {
    OXCART_TELL_SANITIZER(__tsan_mutex_pre_unlock(this, 0));
    if (state_.exchange(kFree, std::memory_order_release) == kAwaited) wake(state_);
    OXCART_TELL_SANITIZER(__tsan_mutex_post_unlock(this, 0));
  }
  /// Tells Clang that the lock is held where it cannot see that, as in a callback. A debug build
  /// checks that some thread holds it.
  void assert_held() const OXCART_ASSERT_CAPABILITY(this) { assert(state_.load() != kFree); }

 private:
  static constexpr std::uint32_t kFree = 0;
  static constexpr std::uint32_t kHeld = 1;
  static constexpr std::uint32_t kAwaited = 2;

  bool take_if_free() {
    std::uint32_t expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire,
                                          std::memory_order_relaxed);
  }
  void wait_and_take();
  /// It uses only the address, since the next owner may have destroyed the mutex.
  static void wake(std::atomic<std::uint32_t>& state);

  std::atomic<std::uint32_t> state_{kFree};
};

/// Holds a mutex until the end of its scope. Unless it is const, it can be released for a while.
template <typename Lockable = Mutex>
class OXCART_SCOPED_CAPABILITY Lock {
 public:
  explicit Lock(Lockable& mutex) OXCART_ACQUIRE(mutex) : mutex_(mutex) { mutex_.lock(); }
  /// Takes over a mutex that this thread has locked.
  Lock(Lockable& mutex, std::adopt_lock_t) OXCART_REQUIRES(mutex) : mutex_(mutex) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() OXCART_RELEASE() {
    if (is_held_) mutex_.unlock();
  }

  void lock() OXCART_ACQUIRE() {
    mutex_.lock();
    is_held_ = true;
  }
  void unlock() OXCART_RELEASE() {
    is_held_ = false;
    mutex_.unlock();
  }

 private:
  Lockable& mutex_;
  bool is_held_ = true;
};

/// Releases a mutex that this thread holds, until the end of its scope.
template <typename Lockable>
class OXCART_SCOPED_CAPABILITY Unlock {
 public:
  explicit Unlock(Lockable& mutex) OXCART_RELEASE(mutex) : mutex_(mutex) { mutex_.unlock(); }
  Unlock(const Unlock&) = delete;
  Unlock& operator=(const Unlock&) = delete;
  ~Unlock() OXCART_RELEASE() { mutex_.lock(); }

 private:
  Lockable& mutex_;
};

/// Lets threads sleep until a condition on guarded state holds. The condition runs under the lock.
class ConditionVariable {
 public:
  void notify_one() { variable_.notify_one(); }
  void notify_all() { variable_.notify_all(); }

  template <typename Condition>
  void wait(Lock<>& lock, const Condition& condition) {
    wait_until(lock, kNever, condition);
  }

  /// Returns whether the condition holds. Meanwhile it runs `interrupt` ten times a second, with
  /// the lock released.
  template <typename Condition>
  bool wait_until(Lock<>& lock, TimePoint until, const Condition& condition,
                  Interrupt interrupt = nullptr) OXCART_NO_THREAD_SAFETY_ANALYSIS {
    // The slices also keep `kNever` from overflowing the standard library's arithmetic.
    const Duration slice = std::chrono::milliseconds(interrupt != nullptr ? 100 : 3'600'000);
    while (
        !variable_.wait_until(lock, std::min(until, Clock::now() + slice), std::cref(condition))) {
      if (Clock::now() >= until) return false;
      if (interrupt == nullptr) continue;
      lock.unlock();
      interrupt();
      lock.lock();
    }
    return true;
  }

 private:
  std::condition_variable_any variable_;
};

}  // namespace oxcart

#undef OXCART_TELL_SANITIZER
