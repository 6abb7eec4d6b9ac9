#include "groups/membership/roster.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace oxcart {

void Roster::join(const MemberStatus& status, TimePoint now) {
  const std::string& name = status.member.name;
  std::erase_if(present_, [&](const PresentMember& each) { return each.member.name == name; });
  std::erase_if(awaited_, [&](const Member& each) { return each.name == name; });
  present_.push_back({status.member, status.min_size});
  note_change(now);
  learn(status, now);
}

void Roster::leave(const Member& member, TimePoint now) {
  std::erase_if(present_, [&](const PresentMember& each) { return each.member == member; });
  note_change(now);
}

void Roster::keep_only(const std::set<std::string>& names, TimePoint now) {
  const auto is_out = [&](const Member& member) { return !names.contains(member.name); };
  const std::size_t removed =
      std::erase_if(present_, [&](const PresentMember& each) { return is_out(each.member); }) +
      std::erase_if(awaited_, is_out);
  if (removed > 0) note_change(now);
}

void Roster::learn(const MemberStatus& status, TimePoint now) {
  if (status.view.epoch > view_.epoch) {
    view_ = status.view;
    needs_new_view_ = false;
    awaited_ = view_.members;
    for (const PresentMember& present : present_) {
      std::erase_if(awaited_, [&](const Member& each) { return each.name == present.member.name; });
    }
    awaited_until_ = after(now, grace_);
    note_change(now);
  }
  if (status.view.epoch == view_.epoch && (status.needs_new_view || status.view.id != view_.id)) {
    needs_new_view_ = true;
    note_change(now);
  }
}

TimePoint Roster::next_due() const {
  if (changed_at_ == kNever) return kNever;
  TimePoint due = changed_at_ + kSettle;
  if (view_.epoch == 0) due = std::max(due, opens_at_);
  return awaited_.empty() ? due : std::max(due, awaited_until_);
}

bool Roster::advance(TimePoint now) {
  if (now < next_due()) return false;
  changed_at_ = kNever;
  awaited_.clear();

  View next{view_.epoch + 1, next_id_++, {}, true};
  std::ranges::copy_if(view_.members, std::back_inserter(next.members),
                       [this](const Member& member) { return is_present(member); });
  for (const auto& [member, min_size] : present_) {
    if (!view_.rank_of(member)) next.members.push_back(member);
    if (present_.size() < min_size) next.is_quorate = false;
  }
  if (next.members == view_.members && !needs_new_view_) return false;
  view_ = std::move(next);
  needs_new_view_ = false;
  return true;
}

bool Roster::is_present(const Member& member) const {
  return std::ranges::find(present_, member, &PresentMember::member) != present_.end();
}

void Roster::note_change(TimePoint now) { changed_at_ = std::min(changed_at_, now); }

}  // namespace oxcart
