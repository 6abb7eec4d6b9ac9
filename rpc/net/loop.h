#pragma once

#include <uv.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "net/endpoint.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// A libuv loop on a thread of its own, the I/O thread. Watches, timers and lookups are made, used
/// and destroyed there, and may be destroyed inside their own callbacks.
class Loop {
 public:
  Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  /// Runs `task` on the I/O thread, unless the loop has been stopped. Returns whether it will.
  bool post(std::function<void()> task);
  /// Likewise, but waits for it and passes on its exception. Returns whether it ran.
  bool run(const std::function<void()>& task);
  /// Runs what was posted and joins the thread. All watches and timers must be gone by then.
  void stop();

  uv_loop_t* get() { return &loop_; }

 private:
  void run_tasks();

  uv_loop_t loop_{};
  uv_async_t wake_{};
  Mutex mutex_;
  std::vector<std::function<void()>> tasks_ OXCART_GUARDED_BY(mutex_);
  bool stopping_ OXCART_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

/// Calls back for as long as a descriptor is ready, or has an error. It must not outlive it.
class Watch {
 public:
  Watch(Loop& loop, int fd, uv_poll_event event, std::function<void()> callback);

 private:
  std::shared_ptr<uv_poll_t> handle_;
};

/// Calls back once.
class Timer {
 public:
  Timer(Loop& loop, Duration delay, std::function<void()> callback);

 private:
  std::shared_ptr<uv_timer_t> handle_;
};

/// Resolves a host name, and calls back once. A lookup cannot be cut short, so it runs on a thread
/// that nobody waits for: libuv's own would hold up closing and exit.
class Lookup {
 public:
  struct Result {
    std::vector<Endpoint> endpoints;
    std::string error;
  };

  Lookup(Loop& loop, const Address& address, std::function<void(Result)> callback);

 private:
  struct Pending;

  std::shared_ptr<Pending> pending_;
  Watch watch_;
};

}  // namespace oxcart::rpc
