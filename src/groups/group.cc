#include "oxcart/group.h"

#include <utility>

#include "groups/membership.h"

namespace oxcart {

Group::Group(const Peer& peer, std::string name, GroupOptions options)
    : membership_(Membership::join(Site::of(peer), std::move(name), std::move(options))) {}

std::vector<std::string> Group::members() const {
  View view = membership_->view();
  std::vector<std::string> names;
  if (!view.is_quorate) return names;
  names.reserve(view.members.size());
  for (Member& member : view.members) names.push_back(std::move(member.name));
  return names;
}

std::uint64_t Group::epoch() const { return membership_->view().epoch; }

void Group::wait(std::size_t size, rpc::TimePoint until, rpc::Interrupt interrupt) const {
  membership_->await_seat(size, until, interrupt);
}

void Group::leave() { membership_->leave(); }

Future Group::all_reduce(const Tree& tree, ReduceOp op, std::string key) {
  return membership_->reduce(Reduction::of(std::move(key), tree, op));
}

Future Group::all_reduce(const Tree& tree, Fold fold, std::string key) {
  return membership_->reduce(Reduction::of(std::move(key), tree, std::move(fold)));
}

}  // namespace oxcart
