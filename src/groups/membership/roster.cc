#include "groups/membership/roster.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace oxcart {

void Roster::attend(const Claim& claim, rpc::TimePoint now) {
  const std::string& name = claim.member.name;
  std::erase_if(attendees_, [&](const Attendee& each) { return each.member.name == name; });
  std::erase_if(awaited_, [&](const Member& each) { return each.name == name; });
  attendees_.push_back({claim.member, claim.min_size});
  note_change(now);
  learn(claim, now);
}

void Roster::leave(const Member& member, rpc::TimePoint now) {
  std::erase_if(attendees_, [&](const Attendee& each) { return each.member == member; });
  note_change(now);
}

void Roster::keep_only(const std::set<std::string>& names, rpc::TimePoint now) {
  const auto is_out = [&](const Member& member) { return !names.contains(member.name); };
  const std::size_t removed =
      std::erase_if(attendees_, [&](const Attendee& each) { return is_out(each.member); }) +
      std::erase_if(awaited_, is_out);
  if (removed > 0) note_change(now);
}

void Roster::learn(const Claim& claim, rpc::TimePoint now) {
  if (claim.view.epoch > view_.epoch) {
    view_ = claim.view;
    is_broken_ = false;
    awaited_ = view_.members;
    for (const Attendee& attendee : attendees_) {
      std::erase_if(awaited_,
                    [&](const Member& each) { return each.name == attendee.member.name; });
    }
    awaited_until_ = rpc::after(now, grace_);
    note_change(now);
  }
  if (claim.view.epoch == view_.epoch && (claim.is_broken || claim.view.id != view_.id)) {
    is_broken_ = true;
    note_change(now);
  }
}

rpc::TimePoint Roster::next_due() const {
  if (changed_at_ == rpc::kNever) return rpc::kNever;
  rpc::TimePoint due = changed_at_ + kSettle;
  if (view_.epoch == 0) due = std::max(due, opens_at_);
  return awaited_.empty() ? due : std::max(due, awaited_until_);
}

bool Roster::advance(rpc::TimePoint now) {
  if (now < next_due()) return false;
  changed_at_ = rpc::kNever;
  awaited_.clear();

  View next{view_.epoch + 1, next_id_++, {}, true};
  std::ranges::copy_if(view_.members, std::back_inserter(next.members),
                       [this](const Member& member) { return is_present(member); });
  for (const auto& [member, min_size] : attendees_) {
    if (!view_.rank_of(member)) next.members.push_back(member);
    if (attendees_.size() < min_size) next.is_quorate = false;
  }
  if (next.members == view_.members && !is_broken_) return false;
  view_ = std::move(next);
  is_broken_ = false;
  return true;
}

bool Roster::is_present(const Member& member) const {
  return std::ranges::find(attendees_, member, &Attendee::member) != attendees_.end();
}

void Roster::note_change(rpc::TimePoint now) { changed_at_ = std::min(changed_at_, now); }

}  // namespace oxcart
