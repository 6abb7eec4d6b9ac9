#include "groups/membership/view.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace oxcart {

std::optional<std::size_t> View::rank_of(const Member& member) const {
  const auto found = std::ranges::find(members, member);
  return found != members.end() ? std::optional(found - members.begin()) : std::nullopt;
}

std::string describe_change(const View& before, const View& after) {
  std::vector<std::string> changes;
  for (const Member& member : before.members) {
    if (!after.rank_of(member)) changes.push_back(fmt::format("'{}' is out", member.name));
  }
  for (const Member& member : after.members) {
    if (!before.rank_of(member)) changes.push_back(fmt::format("'{}' has joined", member.name));
  }
  return changes.empty() ? "a member asked for a new epoch"
                         : fmt::format("{}", fmt::join(changes, ", "));
}

void MemberStatus::enter(View next) {
  view = std::move(next);
  needs_new_view = false;
}

}  // namespace oxcart
