#include "group/commit_ledger.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace oxcart::rpc::simulator {
namespace {

std::vector<Member> survivors(const View& before, const View& later) {
  std::vector<Member> members;
  std::ranges::copy_if(before.members, std::back_inserter(members),
                       [&](const Member& member) { return later.rank_of(member).has_value(); });
  return members;
}

}  // namespace

void CommitLedger::on_view_made(const View& view) {
  world_.trace("epoch {}: {}", view.epoch,
               describe_change(views_.empty() ? View{} : views_.back().second, view));
  views_.emplace_back(world_.now, view);
}

void CommitLedger::on_fault(TimePoint until) {
  if (until == kNever) {
    has_open_fault_ = true;
  } else {
    healed_at_ = std::max(healed_at_, until);
  }
}

void CommitLedger::on_healed() {
  has_open_fault_ = false;
  on_fault(world_.now);
}

ReductionId CommitLedger::on_propose(const View& view, const Member& member,
                                     const std::string& key) {
  const auto id = ReductionId{parts_.size()};
  Progress& progress = progress_[{view.id, member.id}];
  parts_.push_back({{view.id, key, progress.proposals[key]++}, member});
  progress.parts.push_back(id);
  slots_[parts_.back().slot].push_back(id);
  return id;
}

void CommitLedger::on_ticket(ReductionId id, std::uint64_t ticket) {
  Part& part = part_of(id);
  require(!part.ticket && part.outcome == Outcome::kOpen, "{} runs a reduction twice",
          part.member.name);
  part.ticket = ticket;
  for (const ReductionId other : slots_.at(part.slot)) {
    require(part_of(other).ticket.value_or(ticket) == ticket,
            "{} and {} run reductions in different orders", part.member.name,
            part_of(other).member.name);
  }
}

void CommitLedger::on_hold(ReductionId id, Result result) {
  Part& part = part_of(id);
  for (const ReductionId input : result) {
    require(part_of(input).slot == part.slot, "{} has a result that mixes two reductions",
            part.member.name);
  }
  part.result = std::move(result);
}

void CommitLedger::on_epoch_end(const View& view, const Member& member) {
  for (const ReductionId id : progress_[{view.id, member.id}].parts) {
    Part& part = part_of(id);
    if (!part.result || part.outcome != Outcome::kOpen) continue;
    world_.trace("{} is in doubt of ticket {} of epoch {}", member.name, *part.ticket, view.epoch);
    part.in_doubt_since = world_.now;
    ++in_doubt_;
  }
}

CommitLedger::Part& CommitLedger::end(ReductionId id, Outcome outcome) {
  Part& part = part_of(id);
  require(part.outcome == Outcome::kOpen, "a reduction of {} has ended twice", part.member.name);
  part.outcome = outcome;
  part.ended_at = world_.now;
  if (part.ticket) {
    world_.trace("{} {} ticket {} of epoch {}", part.member.name,
                 outcome == Outcome::kCommitted ? "commits" : "aborts", *part.ticket,
                 view_of(part.slot).epoch);
  }
  return part;
}

void CommitLedger::on_commit(ReductionId id, const View& view, TimePoint entered_at) {
  const Part& part = end(id, Outcome::kCommitted);
  const std::string& name = part.member.name;
  ++commits_;
  require(part.result.has_value(), "{} commits a result that it does not hold", name);
  Progress& progress = progress_.at({std::get<0>(part.slot), part.member.id});
  require(part.ticket == progress.commits++, "{} commits out of order", name);
  for (const Member& member : survivors(view_of(part.slot), view)) {
    const Part* other = find_part(part.slot, member);
    require(other != nullptr && other->result, "{} commits a result that {} lacks", name,
            member.name);
    require(other->result == part.result, "{} and {} have different results", name, member.name);
    require(other->outcome != Outcome::kAborted || other->ended_at >= entered_at,
            "{} commits a result that {} had aborted before it was asked", name, member.name);
  }
}

void CommitLedger::on_abort(ReductionId id, bool is_leaving) {
  const bool is_given_up = world_.now >= after(part_of(id).in_doubt_since, kTimeout);
  const Part& part = end(id, is_leaving    ? Outcome::kLeft
                             : is_given_up ? Outcome::kGivenUp
                                           : Outcome::kAborted);
  require(!is_given_up || has_open_fault_ || world_.now < healed_at_ + kRecovery,
          "{} stayed in doubt until its timeout, long after the last fault", part.member.name);
}

void CommitLedger::finish() const {
  for (const auto& [slot, ids] : slots_) {
    std::vector<const Part*> parts;
    parts.reserve(ids.size());
    for (const ReductionId id : ids) parts.push_back(&parts_[static_cast<std::size_t>(id)]);
    const bool all_hold = std::cmp_equal(
        std::ranges::count_if(parts, [](const Part* part) { return part->result.has_value(); }),
        view_of(slot).members.size());
    for (const Part* aborted : parts) {
      if (aborted->outcome != Outcome::kAborted) continue;
      // This is why a result that any member has acted on reaches all, even if that member died.
      require(!all_hold, "{} aborts a result that every member holds", aborted->member.name);
      for (const Part* other : parts) {
        if (other->outcome == Outcome::kCommitted) check_agreement(slot, *other, *aborted);
      }
    }
  }
}

// Survivors may disagree only if a second fault changed who they are before both had decided.
void CommitLedger::check_agreement(const Slot& slot, const Part& committed,
                                   const Part& aborted) const {
  const View& view = view_of(slot);
  std::optional<std::vector<Member>> first_survivors;
  bool is_later = false;
  for (const auto& [made_at, later] : views_) {
    if (is_later && made_at <= std::max(committed.ended_at, aborted.ended_at)) {
      if (!first_survivors) first_survivors = survivors(view, later);
      if (!later.rank_of(aborted.member) || survivors(view, later) != first_survivors) return;
    }
    is_later = is_later || later.id == view.id;
  }
  throw Violation(fmt::format("the survivors {} and {} are divided over ticket {} of epoch {}",
                              committed.member.name, aborted.member.name, *committed.ticket,
                              view.epoch));
}

const CommitLedger::Part* CommitLedger::find_part(const Slot& slot, const Member& member) const {
  for (const ReductionId id : slots_.at(slot)) {
    const Part& part = parts_[static_cast<std::size_t>(id)];
    if (part.member == member) return &part;
  }
  return nullptr;
}

const View& CommitLedger::view_of(const Slot& slot) const {
  return std::ranges::find(views_, std::get<0>(slot),
                           [](const auto& made) { return made.second.id; })
      ->second;
}

}  // namespace oxcart::rpc::simulator
