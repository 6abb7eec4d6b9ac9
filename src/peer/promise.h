#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <variant>
#include <vector>

#include "oxcart/batching/tree.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"

namespace oxcart {

/// What is behind a `Future` that is no single call. Any thread may use it.
class Promise {
 public:
  using Outcome = std::variant<Tree, rpc::Error>;

  /// The first outcome counts.
  void settle(Outcome outcome);

  bool done() const { return done_.load(); }
  bool wait(rpc::TimePoint until, rpc::Interrupt interrupt);
  void on_done(std::function<void()> callback);
  /// Needs `done()`.
  const Outcome& outcome() const { return outcome_; }

 private:
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable settled_;
  std::vector<std::function<void()>> callbacks_;
  Outcome outcome_;
  std::atomic<bool> done_{false};
};

}  // namespace oxcart
