#pragma once

#include <atomic>
#include <cstdint>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/yield_policy.h"

namespace oxcart {

/// A count in shared memory that any process raises, and that one thread waits on. It takes no
/// lock, so a process that is killed halfway leaves at worst a wake-up undone.
class SharedCounter {
 public:
  std::uint64_t count() const { return count_.load(); }
  void raise(std::uint64_t by);
  /// Gives the count a short while to reach `target`, without sleeping.
  void spin(std::uint64_t target, rpc::TimePoint until, rpc::YieldPolicy& yields) const;
  /// Returns false if `until` comes before the count reaches `target`.
  bool wait(std::uint64_t target, rpc::TimePoint until);
  void reset() { count_ = 0; }

 private:
  std::atomic<std::uint64_t> count_{0};
  std::atomic<std::uint64_t> wake_at_{0};
  std::atomic<std::uint32_t> asleep_{0};
};

}  // namespace oxcart
