#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <variant>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// What is behind a `TreeFuture` that is no single call. Any thread may use it.
class Promise {
 public:
  using Outcome = std::variant<Tree, rpc::Error>;

  /// The first outcome counts. If `thrown` is given, the future throws that in its place.
  void settle(Outcome outcome, std::exception_ptr thrown = nullptr);

  bool done() const { return done_.load(); }
  bool wait(rpc::TimePoint until, rpc::Interrupt interrupt);
  void on_done(std::function<void()> callback);
  /// Needs `done()`.
  const Outcome& outcome() const { return outcome_; }
  const std::exception_ptr& thrown() const { return thrown_; }

 private:
  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable settled_;
  std::vector<std::function<void()>> callbacks_;
  Outcome outcome_;
  std::exception_ptr thrown_;
  std::atomic<bool> done_{false};
};

}  // namespace oxcart
