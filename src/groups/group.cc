#include "oxcart/group.h"

#include <utility>

#include "groups/group_service.h"

namespace oxcart {

Group::Group(const Peer& peer, const std::string& name, GroupOptions options)
    : Group(peer, GroupSetup{std::move(options.broker), options.min_size}, name) {}

Group::Group(const Peer& peer, const GroupSetup& setup, const std::string& name)
    : membership_(GroupService::join(PeerContext::of(peer), name, setup)),
      dispatcher_(peer.dispatcher_) {}

std::vector<std::string> Group::members() const {
  View view = membership_->view();
  std::vector<std::string> names;
  if (!view.is_quorate) return names;
  names.reserve(view.members.size());
  for (Member& member : view.members) names.push_back(std::move(member.name));
  return names;
}

std::uint64_t Group::epoch() const { return membership_->view().epoch; }

void Group::wait(std::size_t size, Deadline until) const {
  membership_->await_coordinator(size, until.time, until.interrupt);
}

void Group::leave() { membership_->leave(); }

TreeFuture Group::reduce(const Tree& tree, ReduceOp op, std::string key) {
  return membership_->reduce(Reduction::of(std::move(key), tree, op));
}

TreeFuture Group::reduce(const Tree& tree, detail::Fold fold, std::string key) {
  return membership_->reduce(Reduction::of(std::move(key), tree, std::move(fold)));
}

}  // namespace oxcart
