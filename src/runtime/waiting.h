#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "oxcart/rpc/clock.h"

namespace oxcart {

/// Like `changed.wait_until`, but runs `interrupt` now and then, with the lock released.
template <typename Variable, typename Lock, typename Condition>
bool wait_until(Variable& changed, Lock& lock, rpc::TimePoint until, rpc::Interrupt interrupt,
                const Condition& condition) {
  const rpc::Duration slice = std::chrono::milliseconds(interrupt != nullptr ? 100 : 3'600'000);
  while (!changed.wait_until(lock, std::min(until, rpc::Clock::now() + slice), condition)) {
    if (rpc::Clock::now() >= until) return false;
    if (interrupt == nullptr) continue;
    lock.unlock();
    interrupt();
    lock.lock();
  }
  return true;
}

}  // namespace oxcart
