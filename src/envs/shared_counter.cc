#include "envs/shared_counter.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace oxcart {
namespace {

// It covers a worker's wait for the slowest of the others, and for a small policy.
constexpr rpc::Duration kSpinFor = std::chrono::microseconds(500);

timespec to_timespec(rpc::TimePoint time) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  return {.tv_sec = seconds.time_since_epoch().count(), .tv_nsec = (time - seconds).count()};
}

}  // namespace

void SharedCounter::raise(std::uint64_t by) {
  const std::uint64_t count = count_ += by;
  if (asleep_.load() != 0 && count >= wake_at_.load() && asleep_.exchange(0) != 0) {
    syscall(SYS_futex, &asleep_, FUTEX_WAKE, 1);
  }
}

void SharedCounter::spin(std::uint64_t target, rpc::TimePoint until,
                         rpc::YieldPolicy& yields) const {
  // Every turn yields, since a pool with a worker for each core has none left for itself.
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
  const timespec deadline = to_timespec(until);
  while (count() < target) {
    if (rpc::Clock::now() >= until) return false;
    wake_at_ = target;
    asleep_ = 1;
    if (count() < target) {
      syscall(SYS_futex, &asleep_, FUTEX_WAIT_BITSET, 1, &deadline, nullptr,
              FUTEX_BITSET_MATCH_ANY);
    }
    asleep_ = 0;
  }
  return true;
}

}  // namespace oxcart
