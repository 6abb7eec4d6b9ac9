#include "link/glob_router.h"

#include <algorithm>
#include <chrono>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

// Calls count as early for this long after the first call to their function has found a match.
constexpr Duration kWarmUp = std::chrono::milliseconds(200);

}  // namespace

GlobRouter::Pick GlobRouter::pick(std::string_view function, TimePoint now) {
  const std::optional<ReplicaChoice> choice = choose(next_, function, now);
  if (!choice) {
    warm_at_.clear();
    return {};
  }
  const bool is_early = is_warming_up(function, now) && choice->is_doubtful;
  if (!is_early) next_ = choice->index + 1;
  return {matches_[choice->index], is_early};
}

bool GlobRouter::is_best(const Destination& link, std::string_view function, TimePoint now) {
  const auto found =
      std::ranges::find_if(matches_, [&link](const auto& match) { return match.get() == &link; });
  const std::optional<ReplicaChoice> choice = choose(found - matches_.begin(), function, now);
  return choice && matches_[choice->index].get() == &link;
}

std::optional<ReplicaChoice> GlobRouter::choose(std::size_t first, std::string_view function,
                                                TimePoint now) {
  replicas_.clear();
  indices_.clear();
  for (std::size_t i = 0; i < matches_.size(); ++i) {
    const std::size_t index = (first + i) % matches_.size();
    const std::optional<Replica> replica = matches_[index]->as_replica(function, now);
    if (!replica) continue;
    replicas_.push_back(*replica);
    indices_.push_back(index);
    if (replica->is_ideal()) break;
  }
  if (replicas_.empty()) return std::nullopt;
  ReplicaChoice choice = choose_replica(replicas_);
  choice.index = indices_[choice.index];
  return choice;
}

bool GlobRouter::is_warming_up(std::string_view function, TimePoint now) {
  if (const auto* const found = warm_at_.find(function)) return now < found->second;
  if (warm_at_.size() >= kIdleFunctionsKept) return false;
  warm_at_.find_or_add(function).second = now + kWarmUp;
  return true;
}

}  // namespace oxcart::rpc
