#include "envs/shared_counter.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "oxcart/base/futex.h"

namespace oxcart {
namespace {

// It covers a worker's wait for the slowest of the others, and for a small policy.
constexpr rpc::Duration kSpinFor = std::chrono::microseconds(500);

}  // namespace

void SharedCounter::raise(std::uint64_t by) {
  const std::uint64_t count = count_ += by;
  if (asleep_.load() != 0 && count >= wake_at_.load() && asleep_.exchange(0) != 0) {
    futex_wake(asleep_, 1, FutexScope::kSharedMemory);
  }
}

void SharedCounter::spin(std::uint64_t target, rpc::TimePoint until,
                         rpc::YieldPolicy& yields) const {
  // Every pass yields, since a pool with a worker for each core has none left for itself.
  rpc::TimePoint now = rpc::Clock::now();
  const rpc::TimePoint stop = std::min(until, now + kSpinFor);
  while (count() < target && now < stop && yields.may_yield(now)) {
    sched_yield();
    const rpc::TimePoint back = rpc::Clock::now();
    yields.on_yield(now, back);
    now = back;
  }
}

bool SharedCounter::wait(std::uint64_t target, rpc::TimePoint until) {
  while (count() < target) {
    if (rpc::Clock::now() >= until) return false;
    wake_at_ = target;
    asleep_ = 1;
    if (count() < target) futex_wait(asleep_, 1, until, FutexScope::kSharedMemory);
    asleep_ = 0;
  }
  return true;
}

}  // namespace oxcart
