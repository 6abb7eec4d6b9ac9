#pragma once

#include <atomic>
#include <cstdint>
#include <shared_mutex>
#include <string_view>

#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Sleeps until either descriptor is readable. It may return early.
void wait_readable(int first, int second, TimePoint until);

/// A descriptor that one thread may close while others use it.
class SharedFd {
 public:
  SharedFd(int fd, std::string_view action) : fd_(fd, action) {}

  /// The caller must know that it cannot be closed meanwhile.
  int get() const { return fd_.get(); }
  /// Calls `action` with the descriptor, unless that is closed.
  template <typename Action>
  void use(const Action& action) const {
    const std::shared_lock lock(mutex_);
    if (fd_) action(fd_.get());
  }
  /// Waits for the uses under way.
  void close();

 private:
  mutable std::shared_mutex mutex_;
  Fd fd_;
};

/// A descriptor that is readable from `set` to `clear`.
class EventFd {
 public:
  EventFd();
  int fd() const { return fd_.get(); }
  void set() const;
  void clear() const;
  /// From then on, `set` and `clear` do nothing.
  void close() { fd_.close(); }

 private:
  SharedFd fd_;
};

/// A descriptor that turns readable at a time which, unlike a libuv timer's, any thread may set.
class Alarm {
 public:
  Alarm();
  int fd() const { return fd_.get(); }
  /// Costs one load when the alarm is already set that early.
  void ring_by(TimePoint when);
  /// Moves it to `later`, if it is set to ring before `soon`. Otherwise it costs one load.
  bool postpone(TimePoint soon, TimePoint later);
  /// Unsets the alarm. Call it before looking for due work, so that no later `ring_by` is lost.
  void clear();
  /// Keeps it from ringing, until the next `ring_by`.
  void cancel();
  /// From then on, the alarm does nothing.
  void close() { fd_.close(); }

 private:
  void schedule(TimePoint when) OXCART_REQUIRES(mutex_);

  SharedFd fd_;
  Mutex mutex_;
  std::atomic<TimePoint> when_{kNever};
};

}  // namespace oxcart::rpc
