#include "runtime/promise.h"

#include <utility>

#include "runtime/waiting.h"

namespace oxcart {

void Promise::settle(Outcome outcome, std::exception_ptr thrown) {
  std::unique_lock lock(mutex_);
  if (done_) return;
  outcome_ = std::move(outcome);
  thrown_ = std::move(thrown);
  done_ = true;
  const auto callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  settled_.notify_all();
  for (const auto& callback : callbacks) callback();
}

bool Promise::wait(rpc::TimePoint until, rpc::Interrupt interrupt) {
  if (done_) return true;
  if (getpid() != process_) {
    throw rpc::Error(rpc::ErrorKind::kOther, "this future was inherited through a fork");
  }
  std::unique_lock lock(mutex_);
  return wait_until(settled_, lock, until, interrupt, [this] { return done(); });
}

void Promise::on_done(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!done_) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback();
}

}  // namespace oxcart
