#include "groups/agreement/in_doubt_resolver.h"

#include <algorithm>

namespace oxcart {

void InDoubtResolver::Doubt::settle(std::uint64_t held_by_all) {
  for (auto& [ticket, held] : std::exchange(remains.in_doubt, {})) {
    held.promise->settle(ticket < held_by_all ? std::move(held.outcome) : remains.error);
  }
}

void InDoubtResolver::add(const View& view, EpochHandle::Remains remains) {
  constexpr std::size_t kRemembered = 1024;
  if (history_.size() == kRemembered) history_.pop_front();
  history_.emplace_back(view.id, remains.tickets_held);
  if (remains.in_doubt.empty()) return;
  const rpc::TimePoint deadline = rpc::after(rpc::Clock::now(), peer_context_.options.timeout);
  in_doubt_.push_back(std::make_shared<Doubt>(Doubt{view, std::move(remains), deadline}));
  strand_.ring_by(deadline);
}

std::uint64_t InDoubtResolver::tickets_held(std::uint64_t view) const {
  const auto found = std::ranges::find(history_, view, [](const auto& each) { return each.first; });
  return found != history_.end() ? found->second : 0;
}

void InDoubtResolver::on_view(const View& view) {
  expire(rpc::Clock::now());
  for (const auto& doubt : in_doubt_) ask(doubt, view);
}

// If one of them is lost meanwhile, the next view starts the asking over.
void InDoubtResolver::ask(const std::shared_ptr<Doubt>& doubt, const View& later) {
  struct Poll {
    std::size_t unanswered = 0;
    std::uint64_t held_by_all = 0;
  };
  const auto poll = std::make_shared<Poll>(Poll{0, doubt->remains.tickets_held});
  std::string body;
  put_count(body, doubt->view.epoch);
  put(body, doubt->view.id);
  for (const Member& member : later.members) {
    if (!doubt->view.rank_of(member)) continue;
    ++poll->unanswered;
    strand_.when_done(
        peer_context_.node->submit(member.name, ServiceRouter::function("recall", resident_),
                                   note(body), peer_context_.options.timeout),
        [doubt, poll](const rpc::Future& call) {
          if (call.error() != nullptr) return;
          const std::uint64_t held = ByteReader(call.reply().body).take_count();
          poll->held_by_all = std::min(poll->held_by_all, held);
          if (--poll->unanswered == 0) doubt->settle(poll->held_by_all);
        });
  }
}

void InDoubtResolver::expire(rpc::TimePoint now) {
  in_doubt_.remove_if([&](const auto& doubt) {
    if (now >= doubt->deadline) doubt->settle(0);
    if (doubt->remains.in_doubt.empty()) return true;
    strand_.ring_by(doubt->deadline);
    return false;
  });
}

}  // namespace oxcart
