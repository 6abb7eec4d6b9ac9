#include "protocol/replica_choice.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

namespace oxcart::rpc {
namespace {

// Two failures in a row pass it.
constexpr double kTolerableFailureRate = 0.15;
// A replica that is on trial or overdue may be stuck, so it gets few calls while others answer.
constexpr std::uint64_t kWeightInDoubt = 16;
// Nor does its clean record make the others look bad, unless they fail most of their calls.
constexpr double kFailureRateWhenOverdue = 0.25;

enum class Preference : std::uint8_t { kReady, kBlocked, kFailing, kLacking };

// Calls that fail everywhere are the caller's doing, so a replica is judged against the best.
std::pair<Preference, std::uint64_t> rank_of(const Replica& replica, double lowest_failure_rate) {
  if (replica.lacks_function) return {Preference::kLacking, replica.load};
  if (replica.failure_rate > kTolerableFailureRate + 2 * lowest_failure_rate &&
      !replica.may_be_retried) {
    return {Preference::kFailing, replica.load};
  }
  if (replica.blocked_for) {
    // Coarse, or waiting callers would change their minds at each answer.
    const auto seconds = std::max<std::int64_t>(*replica.blocked_for / std::chrono::seconds(1), 0);
    return {Preference::kBlocked, std::bit_width(static_cast<std::uint64_t>(seconds))};
  }
  const bool is_in_doubt = replica.is_on_trial || replica.is_overdue;
  return {Preference::kReady,
          replica.load + (is_in_doubt ? (kWeightInDoubt - 1) * replica.in_flight : 0)};
}

}  // namespace

bool Replica::is_ideal() const {
  return load == 0 && !lacks_function && !blocked_for && failure_rate <= kTolerableFailureRate;
}

ReplicaChoice choose_replica(std::span<const Replica> replicas) {
  double lowest = 1;
  bool has_trial = false;
  for (const Replica& replica : replicas) {
    if (replica.lacks_function) continue;
    lowest = std::min(
        lowest, std::max(replica.failure_rate, replica.is_overdue ? kFailureRateWhenOverdue : 0));
    has_trial |= replica.is_on_trial;
  }
  const auto best = std::ranges::min_element(
      replicas, {}, [lowest](const Replica& replica) { return rank_of(replica, lowest); });
  return {static_cast<std::size_t>(best - replicas.begin()),
          lowest > kTolerableFailureRate || (has_trial && best->in_flight > 0)};
}

}  // namespace oxcart::rpc
