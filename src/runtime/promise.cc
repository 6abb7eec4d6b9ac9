#include "runtime/promise.h"

#include <utility>
#include <vector>

namespace oxcart {

void Promise::settle(Outcome outcome, std::exception_ptr thrown) {
  std::vector<Callback> callbacks;
  Lock lock(mutex_);
  if (done()) return;
  outcome_ = std::move(outcome);
  thrown_ = std::move(thrown);
  mark_done(callbacks);
  lock.unlock();
  settled_.notify_all();
  for (const Callback& callback : callbacks) callback();
}

bool Promise::wait(TimePoint until, Interrupt interrupt) {
  if (done()) return true;
  if (generation_ != fork_generation()) {
    throw rpc::Error(rpc::ErrorKind::kOther, "this future was inherited through a fork");
  }
  Lock lock(mutex_);
  return settled_.wait_until(lock, until, [this] { return done(); }, interrupt);
}

const Tree& Promise::result() const {
  if (thrown_) std::rethrow_exception(thrown_);
  if (const auto* error = std::get_if<rpc::Error>(&outcome_)) throw rpc::Error(*error);
  return std::get<Tree>(outcome_);
}

}  // namespace oxcart
