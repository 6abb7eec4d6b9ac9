#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc::simulator {

using namespace std::chrono_literals;

/// SplitMix64. The standard distributions differ between libraries, and a seed must not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  std::uint64_t below(std::uint64_t end) { return next() % end; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }
  Duration up_to(Duration most) { return Duration(below(most.count() + 1)); }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::uint64_t state_;
};

/// A guarantee of the product is broken.
class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> otherwise, Args&&... args) {
  if (!holds) throw Violation(fmt::format(otherwise, std::forward<Args>(args)...));
}

/// What a run has been through, by the name of each thing that it counts.
using Totals = std::map<std::string_view, std::uint64_t>;

/// The only clock and the only source of chance.
struct World {
  template <typename... Args>
  void trace(fmt::format_string<Args...> text, Args&&... args) const {
    if (!is_traced) return;
    fmt::print("{:12.6f} {}\n", in_seconds(now.time_since_epoch()),
               fmt::format(text, std::forward<Args>(args)...));
  }

  Random random;
  bool is_traced = false;
  TimePoint now{};
};

}  // namespace oxcart::rpc::simulator
