#pragma once

#include <cstdint>

namespace oxcart::rpc::simulator {

/// Runs a broker's `Roster` and its members' `MemberStatus`es through joins, kills, freezes, lost
/// links and restarts of the broker. Returns the number of views made. Throws if the group does not
/// hold.
std::uint64_t run_membership(std::uint64_t seed, bool is_traced);

}  // namespace oxcart::rpc::simulator
