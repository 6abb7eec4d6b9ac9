#pragma once

#include <coroutine>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "oxcart/base/mutex.h"

namespace oxcart {

/// The coroutines that must not go on once a peer is gone: those that its handlers have started,
/// and those that await its futures. Any thread may use this.
class Coroutines : public std::enable_shared_from_this<Coroutines> {
 public:
  /// While it lives, coroutines that start on this thread belong to `owner`, which may be null.
  class Scope {
   public:
    explicit Scope(Coroutines* owner);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Coroutines* outer_;
  };

  /// That of the innermost scope, or null.
  static Coroutines* current();

  /// A coroutine runs on this thread until `leave`.
  void enter();
  void leave();
  /// Throws `kCancelled` once `cancel_all` has begun.
  void check_not_cancelled();

  /// Returns what resumes `waiter`, unless `cancel_all` has done so. Throws like the above.
  std::function<void()> suspend(std::coroutine_handle<> waiter);
  /// Resumes the suspended ones here, and waits for those that run on other threads.
  void cancel_all();

 private:
  void resume(std::uint64_t id);

  Mutex mutex_;
  ConditionVariable has_left_;
  std::map<std::uint64_t, std::coroutine_handle<>> suspended_ OXCART_GUARDED_BY(mutex_);
  std::vector<std::thread::id> running_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t next_id_ OXCART_GUARDED_BY(mutex_) = 0;
  bool is_cancelled_ OXCART_GUARDED_BY(mutex_) = false;
};

}  // namespace oxcart
