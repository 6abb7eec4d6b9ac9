#pragma once

#include <cstdint>

#include "world.h"

namespace oxcart::rpc::simulator {

/// Runs a broker's `Roster` and its members' `MemberStatus`es through joins, kills, freezes, lost
/// links and restarts of the broker. Throws if the group does not
/// hold.
Totals run_membership_scenario(std::uint64_t seed, bool is_traced);

}  // namespace oxcart::rpc::simulator
