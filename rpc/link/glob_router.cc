#include "link/glob_router.h"

#include <algorithm>
#include <chrono>

#include "oxcart/base/random.h"
#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

// Calls count as early for this long after the first call to their function has found a match.
constexpr Duration kWarmUp = std::chrono::milliseconds(200);

}  // namespace

GlobRouter::Pick GlobRouter::pick(std::string_view function, CallMode mode, TimePoint now,
                                  Avoided avoided) {
  Turn& turn = turn_of(function, mode, now);
  const std::optional<ReplicaChoice> choice = choose(turn.next, function, mode, now, avoided);
  if (!choice) {
    if (avoided.empty()) turns_.clear();
    return {};
  }
  const bool is_early = now < turn.warm_at && choice->is_doubtful;
  if (!is_early) turn.next = choice->index + 1;
  return {matches_[choice->index], is_early, matches_.size() > 1};
}

bool GlobRouter::is_best(const Destination& link, std::string_view function, CallMode mode,
                         TimePoint now) {
  const auto found =
      std::ranges::find_if(matches_, [&link](const auto& match) { return match.get() == &link; });
  const std::optional<ReplicaChoice> choice = choose(found - matches_.begin(), function, mode, now);
  return choice && matches_[choice->index].get() == &link;
}

std::vector<std::string> GlobRouter::members(TimePoint now) const {
  std::vector<std::string> names;
  for (const std::shared_ptr<Link>& match : matches_) {
    if (match->as_replica(kReservedPrefix, now)) names.push_back(match->name());
  }
  return names;
}

std::optional<ReplicaChoice> GlobRouter::choose(std::size_t first, std::string_view function,
                                                CallMode mode, TimePoint now, Avoided avoided) {
  replicas_.clear();
  indices_.clear();
  for (std::size_t i = 0; i < matches_.size(); ++i) {
    const std::size_t index = (first + i) % matches_.size();
    if (std::ranges::count(avoided, matches_[index].get()) > 0) continue;
    const std::optional<Replica> replica = matches_[index]->as_replica(function, now);
    if (!replica) continue;
    replicas_.push_back(*replica);
    indices_.push_back(index);
    if (replica->is_ideal(mode)) break;
  }
  if (replicas_.empty()) return std::nullopt;
  ReplicaChoice choice = choose_replica(replicas_, mode);
  choice.index = indices_[choice.index];
  return choice;
}

GlobRouter::Turn& GlobRouter::turn_of(std::string_view function, CallMode mode, TimePoint now) {
  if (auto* const found = turns_.find(function)) return found->second;
  if (turns_.size() >= kIdleFunctionsKept) return shared_turn_;
  // Or callers that open one session each would all open it on their first match.
  const std::size_t first = mode == CallMode::kOpen ? random_id() / 2 : 0;
  return turns_.find_or_add(function).second = {.next = first, .warm_at = now + kWarmUp};
}

}  // namespace oxcart::rpc
