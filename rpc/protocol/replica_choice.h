#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "oxcart/rpc/call_mode.h"
#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// What a caller knows of one match of a glob, for one function.
struct Replica {
  /// No other can be better, so the search may end here.
  bool is_ideal(CallMode mode) const;

  std::uint64_t load = 0;       ///< See `LinkProtocol::load`.
  std::uint64_t in_flight = 0;  ///< The calls to the function that this caller awaits.
  std::uint64_t sessions = 0;   ///< Those that this caller has open there, or is opening.
  bool lacks_function = false;
  bool is_on_trial = false;  ///< It has enough calls to answer, and none has ended yet.
  bool is_overdue = false;   ///< It has enough calls, and has answered none for unusually long.
  double failure_rate = 0;
  bool may_be_retried = true;
  /// Set while callers wait for credit: the time since a call last got through.
  std::optional<Duration> blocked_for{};
};

struct ReplicaChoice {
  std::size_t index = 0;
  /// A short wait may show a better one: all are failing, or first calls are still out.
  bool is_doubtful = false;
};

/// Of equals, the first is chosen. `replicas` must not be empty.
ReplicaChoice choose_replica(std::span<const Replica> replicas, CallMode mode);

}  // namespace oxcart::rpc
