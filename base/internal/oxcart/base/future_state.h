#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "oxcart/base/clock.h"
#include "oxcart/base/mutex.h"

namespace oxcart {

/// The state that the copies of a future share: whether it has ended, and who is to be told. Every
/// kind of future is a handle on one. A subclass holds the outcome, and knows how to wait for it.
/// Any thread may use it.
class FutureState {
 public:
  using Callback = std::function<void()>;

  FutureState() = default;
  FutureState(const FutureState&) = delete;
  FutureState& operator=(const FutureState&) = delete;
  virtual ~FutureState() = default;

  /// Once it is true, the outcome never changes and may be read with no lock.
  bool done() const { return done_.load(); }
  /// Blocks until the future has ended or `until` has passed. Returns `done()`.
  virtual bool wait(TimePoint until, Interrupt interrupt) = 0;
  /// Returns whether this ended the future.
  virtual bool cancel() { return false; }
  /// Runs `callback` on the thread that ends the future, or now if it has ended. The callback must
  /// neither block nor throw.
  virtual void on_done(Callback callback);

 protected:
  /// Follows the storing of the outcome. It adds the waiting callbacks to `due`, for the caller to
  /// run once it holds no lock.
  void mark_done(std::vector<Callback>& due) OXCART_REQUIRES(mutex_) {
    done_.store(true, std::memory_order_release);
    if (!callbacks_.empty()) move_callbacks(due);
  }

  Mutex mutex_;

 private:
  void move_callbacks(std::vector<Callback>& due) OXCART_REQUIRES(mutex_);

  std::atomic<bool> done_{false};
  std::vector<Callback> callbacks_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
