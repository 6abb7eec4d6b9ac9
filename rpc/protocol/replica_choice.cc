#include "protocol/replica_choice.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <tuple>

namespace oxcart::rpc {
namespace {

// Two failures in a row pass it.
constexpr double kTolerableFailureRate = 0.15;
// A replica that is on trial or overdue may be stuck, so it gets few calls while others answer.
constexpr std::uint64_t kWeightInDoubt = 16;
// Nor does its clean record make the others look bad, unless they fail most of their calls.
constexpr double kFailureRateWhenOverdue = 0.25;

enum class Preference : std::uint8_t { kReady, kBlocked, kFailing, kLacking };

// The lowest is the best: by preference, then sessions, then load or the time blocked.
using Rank = std::tuple<Preference, std::uint64_t, std::uint64_t>;

// Calls that fail everywhere are the caller's doing, so a replica is judged against the best.
Rank rank_of(const Replica& replica, CallMode mode, double lowest_failure_rate) {
  if (replica.lacks_function) return {Preference::kLacking, 0, replica.load};
  if (replica.failure_rate > kTolerableFailureRate + 2 * lowest_failure_rate &&
      !replica.may_be_retried) {
    return {Preference::kFailing, 0, replica.load};
  }
  if (replica.blocked_for) {
    // Coarse, or waiting callers would change their minds at each answer.
    const auto seconds = std::max<std::int64_t>(*replica.blocked_for / std::chrono::seconds(1), 0);
    return {Preference::kBlocked, 0, std::bit_width(static_cast<std::uint64_t>(seconds))};
  }
  const std::uint64_t doubt = (kWeightInDoubt - 1) * replica.in_flight;
  // A session stays where it opens, so the load of that moment only decides between equals.
  const std::uint64_t sessions =
      mode == CallMode::kOpen ? replica.sessions + (replica.is_overdue ? doubt : 0) : 0;
  return {Preference::kReady, sessions,
          replica.load + (replica.is_on_trial || replica.is_overdue ? doubt : 0)};
}

}  // namespace

bool Replica::is_ideal(CallMode mode) const {
  return load == 0 && (mode != CallMode::kOpen || sessions == 0) && !lacks_function &&
         !blocked_for && failure_rate <= kTolerableFailureRate;
}

ReplicaChoice choose_replica(std::span<const Replica> replicas, CallMode mode) {
  double lowest = 1;
  bool has_trial = false;
  for (const Replica& replica : replicas) {
    if (replica.lacks_function) continue;
    lowest = std::min(
        lowest, std::max(replica.failure_rate, replica.is_overdue ? kFailureRateWhenOverdue : 0));
    has_trial |= replica.is_on_trial;
  }
  const auto best = std::ranges::min_element(
      replicas, {}, [&](const Replica& replica) { return rank_of(replica, mode, lowest); });
  return {static_cast<std::size_t>(best - replicas.begin()),
          lowest > kTolerableFailureRate || (has_trial && best->in_flight > 0)};
}

}  // namespace oxcart::rpc
