#pragma once

#include <cstdint>

#include "world.h"

namespace oxcart::rpc::simulator {

/// Runs a group whose members reduce while they join, leave, die, freeze, stall and lose links, and
/// while their broker restarts. Then it heals them, and demands progress. Throws `Violation`.
Totals run_commit_scenario(std::uint64_t seed, bool is_traced);

}  // namespace oxcart::rpc::simulator
