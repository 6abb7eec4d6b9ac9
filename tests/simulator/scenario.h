#pragma once

#include <cstdint>

#include "world.h"

namespace oxcart::rpc::simulator {

/// Runs a few nodes through calls and faults, heals them, and demands progress. Throws if a
/// guarantee is broken.
Totals run_call_scenario(std::uint64_t seed, bool is_traced);

}  // namespace oxcart::rpc::simulator
