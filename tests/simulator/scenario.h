#pragma once

#include <cstdint>

namespace oxcart::rpc::simulator {

struct SharedCounter {
  bool operator==(const SharedCounter&) const = default;

  std::uint64_t calls = 0;
  std::uint64_t results = 0;
  std::uint64_t faults = 0;
  std::uint64_t resumes = 0;
  std::uint64_t steps = 0;
};

/// Runs a few nodes through calls and faults, heals them, and demands progress. Throws if the
/// promise is broken.
SharedCounter run_scenario(std::uint64_t seed, bool is_traced);

}  // namespace oxcart::rpc::simulator
