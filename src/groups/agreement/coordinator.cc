#include "groups/agreement/coordinator.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <exception>
#include <ranges>
#include <span>
#include <string_view>

#include "groups/agreement/proposal.h"
#include "groups/collectives/outline.h"

namespace oxcart {
namespace {

constexpr int kMissesToDismiss = 2;

using RequestsByRank = std::span<const std::optional<RequestId>>;

std::optional<ReduceOp> op_of(const wire::Propose& proposal) {
  const auto op = static_cast<ReduceOp>(proposal.op);
  return op <= ReduceOp::kMax ? std::optional(op) : std::nullopt;
}

std::string method_of(const wire::Propose& proposal) {
  const std::optional<ReduceOp> op = op_of(proposal);
  return op ? fmt::format("op '{}' on the backend '{}'", name_of(*op), proposal.backend)
            : "a function as op";
}

bool has_all(RequestsByRank requests) {
  return std::ranges::all_of(requests, [](const auto& request) { return request.has_value(); });
}

// The coordinator's own request goes last, since it may leave as soon as that is answered.
void answer_all(RequestsByRank requests, const wire::Packet& packet, CommitEffects& effects) {
  for (const auto& request : std::views::reverse(requests)) {
    if (request) effects.add(effect::Reply{*request, packet});
  }
}

}  // namespace

Coordinator::Coordinator(const View& view, const View& last_worked, DecodeRules rules,
                         GroupFeatures own)
    : rules_(rules) {
  for (const Member& member : view.members) {
    names_.push_back(member.name);
    members_.push_back({.is_newcomer = !last_worked.rank_of(member)});
  }
  members_.front().features = own | kGroupOnOneHost;
}

void Coordinator::on_watch(RequestId request, const wire::Watch& watch, TimePoint now,
                           CommitEffects& effects) {
  Participant& member = members_[watch.header.rank];
  if (member.features) throw_malformed("a member watches twice");
  member.watch = request;
  member.features = watch.details ? watch.details->features : 0;
  for (auto& [early, proposal] : std::exchange(member.before_watch, {})) {
    on_propose(early, std::move(proposal), now, effects);
  }
}

void Coordinator::on_propose(RequestId request, wire::Propose proposal, TimePoint now,
                             CommitEffects& effects) {
  const std::size_t rank = proposal.header.rank;
  if (!members_[rank].features) {
    members_[rank].before_watch.emplace_back(request, std::move(proposal));
    return;
  }
  on_activity(rank);

  const auto entry = pending_.try_emplace(proposal.key).first;
  std::deque<PendingReduction>& queue = entry->second;
  if (queue.empty() || queue.back().requests[rank]) {
    queue.push_back({.requests = Requests(members_.size()),
                     .proposals = std::vector<wire::Propose>(members_.size()),
                     .began = now});
  }
  PendingReduction& pending = *std::ranges::partition_point(
      queue, [rank](const PendingReduction& each) { return each.requests[rank].has_value(); });
  pending.requests[rank] = request;
  pending.deadline = std::min(pending.deadline, after(now, proposal.max_wait));
  pending.proposals[rank] = std::move(proposal);

  const bool is_late = pending.state == PendingReduction::State::kTimedOut;
  if (is_late) effects.add(effect::Reply{request, pending.refusal});
  if (!has_all(pending.requests)) return;
  if (!is_late) answer_all(pending.requests, wire::write(decide(pending)), effects);
  queue.pop_front();
  if (queue.empty()) pending_.erase(entry);
}

wire::Verdict Coordinator::decide(const PendingReduction& pending) {
  GroupFeatures features = ~GroupFeatures{0};
  for (const Participant& member : members_) features &= member.features.value();
  if ((features & kExtendedGroup) == 0) features = 0;  // The first release could not read them.
  try {
    wire::Packet outline = encode_outline(merge(pending));
    return {features, next_ticket_++, std::move(outline)};
  } catch (const BatchError& error) {
    return {.refusal = rpc::Error(rpc::ErrorKind::kBatch, error.what())};
  } catch (const std::exception& error) {
    return {.refusal = rpc::Error(rpc::ErrorKind::kEncode, error.what())};
  }
}

Tree Coordinator::merge(const PendingReduction& pending) const {
  const std::string method = method_of(pending.proposals[0]);
  std::vector<Tree> outlines;
  for (std::size_t rank = 0; rank < names_.size(); ++rank) {
    if (const std::string other = method_of(pending.proposals[rank]); other != method) {
      throw BatchError(fmt::format("the members differ: '{}' has {}, and '{}' has {}", names_[0],
                                   method, names_[rank], other));
    }
    outlines.push_back(decode_outline(pending.proposals[rank].outline, rules_));
  }
  return merge_outlines(outlines, names_, op_of(pending.proposals[0]).value_or(ReduceOp::kSum));
}

void Coordinator::on_hold(RequestId request, const wire::Hold& hold, CommitEffects& effects) {
  if (hold.ticket >= next_ticket_) throw_malformed("a member holds a result that has no ticket");
  Requests& requests = holders_.try_emplace(hold.ticket, members_.size()).first->second;
  if (requests[hold.header.rank]) throw_malformed("a member holds a result twice");
  requests[hold.header.rank] = request;
  if (!has_all(requests)) return;
  answer_all(requests, {}, effects);
  holders_.erase(hold.ticket);
}

std::vector<std::size_t> Coordinator::expire(TimePoint now, CommitEffects& effects) {
  std::vector<std::size_t> dismissed;
  for (auto& [key, queue] : pending_) {
    for (PendingReduction& pending : queue) {
      if (pending.state == PendingReduction::State::kGathering && now >= pending.deadline) {
        time_out(key, pending, now, dismissed, effects);
      }
    }
  }
  return dismissed;
}

TimePoint Coordinator::next_deadline() const {
  TimePoint next = kNever;
  for (const auto& [key, queue] : pending_) {
    for (const PendingReduction& pending : queue) {
      if (pending.state == PendingReduction::State::kGathering) {
        next = std::min(next, pending.deadline);
      }
    }
  }
  return next;
}

void Coordinator::time_out(const std::string& key, PendingReduction& pending, TimePoint now,
                           std::vector<std::size_t>& dismissed, CommitEffects& effects) {
  // Newcomers alone cannot go on without a member that has worked: it has the state that they lack.
  bool only_newcomers_wait = next_ticket_ == 0;
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (pending.requests[rank] && !members_[rank].is_newcomer) only_newcomers_wait = false;
  }
  std::vector<std::string_view> late;
  std::vector<std::string_view> left_out;
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (pending.requests[rank]) continue;
    late.emplace_back(names_[rank]);
    Participant& member = members_[rank];
    if (only_newcomers_wait && !member.is_newcomer) continue;
    // Reductions that waited at the same time count as one miss.
    if (pending.began < member.missed_at) continue;
    member.missed_at = now;
    const bool can_be_dismissed = (member.features.value_or(0) & kExtendedGroup) != 0;
    if (++member.misses == kMissesToDismiss && can_be_dismissed) {
      dismissed.push_back(rank);
      left_out.emplace_back(names_[rank]);
    }
  }
  std::string message = fmt::format("'{}' did not take part in time", fmt::join(late, "', '"));
  if (!key.empty()) message += fmt::format(", for the key '{}'", key);
  if (!left_out.empty()) {
    message += fmt::format("; the group goes on without '{}'", fmt::join(left_out, "', '"));
  }
  pending.state = PendingReduction::State::kTimedOut;
  pending.refusal =
      wire::write(wire::Verdict{.refusal = rpc::Error(rpc::ErrorKind::kTimeout, message)});
  answer_all(pending.requests, pending.refusal, effects);
}

std::optional<std::size_t> Coordinator::watcher(RequestId request) const {
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (members_[rank].watch == request) return rank;
  }
  return std::nullopt;
}

void Coordinator::end(const rpc::Error& error, CommitEffects& effects) const {
  const auto refuse = [&](const std::optional<RequestId>& request) {
    if (request) effects.add(effect::Refuse{*request, error});
  };
  for (const Participant& member : members_) {
    refuse(member.watch);
    for (const auto& [request, proposal] : member.before_watch) refuse(request);
  }
  for (const auto& [ticket, requests] : holders_) std::ranges::for_each(requests, refuse);
  for (const auto& [key, queue] : pending_) {
    for (const PendingReduction& pending : queue) {
      if (pending.state == PendingReduction::State::kGathering) {
        std::ranges::for_each(pending.requests, refuse);
      }
    }
  }
}

}  // namespace oxcart
