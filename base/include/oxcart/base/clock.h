#pragma once

#include <chrono>

namespace oxcart {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
using Duration = Clock::duration;

inline constexpr TimePoint kNever = TimePoint::max();

/// `start + wait`, or `kNever` where that would overflow. A negative wait counts as none.
constexpr TimePoint after(TimePoint start, Duration wait) {
  if (wait < Duration::zero()) return start;
  return wait >= kNever - start ? kNever : start + wait;
}

constexpr double in_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

/// Called about ten times a second by a thread that is blocked. It throws to end the wait.
using Interrupt = void (*)();

}  // namespace oxcart
