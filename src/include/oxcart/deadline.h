#pragma once

#include <chrono>

#include "oxcart/rpc/clock.h"

namespace oxcart {

/// When a wait gives up: never, at a time, or after a duration from now.
struct Deadline {
  Deadline() = default;
  /// `check` is called ten times a second, and throws to end the wait early.
  Deadline(rpc::TimePoint at, rpc::Interrupt check = nullptr) : time(at), interrupt(check) {}
  template <typename Rep, typename Period>
  Deadline(std::chrono::duration<Rep, Period> wait) {
    // Compared as floats, since `hours::max()` has no equal in nanoseconds.
    if (std::chrono::duration<double>(wait) >= rpc::Duration::max()) return;
    time = rpc::after(rpc::Clock::now(), std::chrono::ceil<rpc::Duration>(wait));
  }

  rpc::TimePoint time = rpc::kNever;
  rpc::Interrupt interrupt = nullptr;
};

}  // namespace oxcart
