#include "groups/agreement/epoch.h"

#include <fmt/format.h>

#include <exception>
#include <utility>
#include <variant>

#include "oxcart/base/cases.h"
#include "runtime/background_error.h"

namespace oxcart {
namespace {

// The labels under which a member that has failed posts its error. Its rank follows.
constexpr std::string_view kProbeLabel = "probe/";
constexpr std::string_view kFailureLabel = "failure/";

}  // namespace

Epoch::Epoch(const CommitOptions& options, View view, std::size_t rank, const View& last_worked,
             std::string host, CommitEffects& effects)
    : options_(options), view_(std::move(view)), rank_(rank) {
  if (rank_ == 0) {
    coordinator_.emplace(view_, last_worked, options_.rules, options_.features);
    effects.add(effect::EpochReady{});
    return;
  }
  const wire::Watch watch{header(), {{options_.features, std::move(host)}}};
  coordinator_calls_[effects.call(view_.members[0], watch, Duration::max())] = {
      CoordinatorCall::Kind::kWatch};
  coordinator_calls_[effects.call(view_.members[0], wire::Greet{header()}, Duration::max())] = {
      CoordinatorCall::Kind::kGreet};
}

// Reductions.

void Epoch::propose(ReductionId reduction, const Proposal& proposal, TimePoint now,
                    CommitEffects& effects) {
  proposed_.emplace(reduction, proposal.outline.structure);
  try {
    const wire::Propose message{
        .header = header(),
        .key = proposal.key,
        .op = proposal.op ? static_cast<std::uint8_t>(*proposal.op) : wire::Propose::kFunctionOp,
        .backend = options_.backend,
        .max_wait = proposal.deadline - now,
        .outline = encode_outline(proposal.outline)};
    // The coordinator decides that time is up, so that all agree. This timeout is for its silence.
    const Duration timeout = after(proposal.deadline, options_.dead_after) - now;
    coordinator_calls_[effects.call(view_.members[0], message, timeout)] = {
        CoordinatorCall::Kind::kPropose, reduction};
  } catch (const std::exception& error) {
    on_call_failed(BackgroundError::current().error, error.what(), effects);
  }
}

void Epoch::on_verdict(ReductionId reduction, const wire::Verdict& verdict,
                       CommitEffects& effects) {
  if (verdict.refusal) {
    effects.add(effect::Abort{reduction, *verdict.refusal});
  } else {
    Tree outline = decode_outline(verdict.outline, options_.rules);
    if (!outline.structure.matches(proposed_.at(reduction))) {
      throw_malformed("the coordinator's outline is not this member's");
    }
    if (verdict.ticket < tickets_held_ || !running_.emplace(verdict.ticket, reduction).second) {
      throw_malformed("the coordinator has given a ticket twice");
    }
    effects.add(
        effect::RunReduction{reduction, verdict.ticket, std::move(outline), verdict.features});
  }
  proposed_.erase(reduction);
}

ReductionId Epoch::hold(std::uint64_t ticket, CommitEffects& effects) {
  const ReductionId reduction = running_.at(ticket);
  held_.insert(running_.extract(ticket));
  tickets_held_ = ticket + 1;
  const wire::Hold message{header(), ticket};
  coordinator_calls_[effects.call(view_.members[0], message, Duration::max())] = {
      .kind = CoordinatorCall::Kind::kHold, .ticket = ticket};
  return reduction;
}

// Replies.

void Epoch::on_reply(GroupCallId call, const CallOutcome& outcome, CommitEffects& effects) {
  const auto* error = std::get_if<rpc::Error>(&outcome);
  if (const auto post = failure_posts_.extract(call)) {
    if (error == nullptr) return on_failure_posted(effects);
    const std::string& name = view_.members[post.mapped()].name;
    on_call_failed(*error, fmt::format("sending to '{}' failed: {}", name, error->what()), effects);
  } else if (const auto ended = coordinator_calls_.extract(call)) {
    if (error != nullptr) return on_call_failed(*error, error->what(), effects);
    try {
      on_coordinator_reply(ended.mapped(), std::get<rpc::Payload>(outcome), effects);
    } catch (const std::exception& thrown) {
      on_call_failed(BackgroundError::current().error, thrown.what(), effects);
    }
  }
}

void Epoch::on_coordinator_reply(const CoordinatorCall& call, const rpc::Payload& reply,
                                 CommitEffects& effects) {
  switch (call.kind) {
    case CoordinatorCall::Kind::kWatch:
      throw_malformed("the coordinator has answered a watch");
    case CoordinatorCall::Kind::kGreet:
      return effects.add(effect::EpochReady{});
    case CoordinatorCall::Kind::kPropose:
      return on_verdict(call.reduction, wire::read<wire::Verdict>(reply), effects);
    case CoordinatorCall::Kind::kHold:
      // All members hold the earlier tickets too, so replies that pass each other do no harm.
      while (!held_.empty() && held_.begin()->first <= call.ticket) {
        effects.add(effect::Commit{held_.extract(held_.begin()).mapped()});
      }
  }
}

// Requests.

void Epoch::on_request(RequestId request, std::string_view caller, wire::GroupRequest message,
                       TimePoint now, CommitEffects& effects) {
  const std::size_t rank = std::visit([](const auto& each) { return each.header.rank; }, message);
  if (rank >= view_.members.size() || view_.members[rank].name != caller) {
    throw_malformed("a call's rank is not its caller's");
  }
  const auto forward_count = [&](auto& count) {
    coordinator().on_activity(rank);
    effects.add(effect::Forward{request, std::move(count)});
  };
  const Cases serve{
      [&](wire::Post& post) { on_post(request, std::move(post), effects); },
      [&](wire::Propose& proposal) {
        coordinator().on_propose(request, std::move(proposal), now, effects);
      },
      [&](wire::Hold& hold) { coordinator().on_hold(request, hold, effects); },
      [&](wire::ReportShare& share) { forward_count(share); },
      [&](wire::CountSamples& count) { forward_count(count); },
      [&](wire::Watch& watch) { coordinator().on_watch(request, watch, now, effects); },
      [&](wire::Greet&) {
        coordinator();
        effects.add(effect::Reply{request});
      },
      [&](wire::Dismiss&) {
        if (rank != 0) throw_malformed("only the coordinator dismisses members");
        const std::string reason = fmt::format(
            "the others go on without '{}', which has missed two reductions in a row", own_name());
        effects.add(effect::Reply{request});
        effects.add(effect::Withdraw{reason});
        end(reason, effects);
      },
      [](wire::Recall&) { throw_malformed("a recall belongs to no epoch"); }};
  std::visit(serve, message);
}

Coordinator& Epoch::coordinator() {
  if (coordinator_) return *coordinator_;
  throw rpc::Error(rpc::ErrorKind::kNoSuchFunction,
                   fmt::format("'{}' is not the coordinator", own_name()));
}

void Epoch::on_post(RequestId request, wire::Post post, CommitEffects& effects) {
  const bool is_failure = post.error && post.label.starts_with(kFailureLabel);
  if (is_failure) lasting_error_ = post.error;
  if (is_failure || (post.error && post.label.starts_with(kProbeLabel))) {
    effects.add(effect::Reply{request});
  } else {
    effects.add(effect::Forward{request, std::move(post)});
  }
}

void Epoch::on_abandoned(RequestId request, CommitEffects& effects) {
  if (const auto rank = coordinator_ ? coordinator_->watcher(request) : std::nullopt) {
    end(fmt::format("'{}' has left it, or was lost", view_.members[*rank].name), effects);
  }
}

// A dismissed member gives up its place at the broker itself, which ends the epoch.
void Epoch::advance(TimePoint now, CommitEffects& effects) {
  if (!coordinator_) return;
  for (const std::size_t rank : coordinator_->expire(now, effects)) {
    effects.add(effect::Warn{
        fmt::format("the {} goes on without '{}', which has missed two reductions in a row",
                    options_.group, view_.members[rank].name)});
    effects.call(view_.members[rank], wire::Dismiss{header()}, options_.timeout);
  }
}

// Failures, and the end.

void Epoch::fail(const rpc::Error& error, CommitEffects& effects) {
  if (error.kind() == rpc::ErrorKind::kGroupChanged) return end(error.what(), effects);
  if (state_ != State::kWorking) return;
  const std::string text = fmt::format("a reduction failed on '{}': {}", own_name(), error.what());
  own_failure_ = error.kind() == rpc::ErrorKind::kRemote
                     ? rpc::Error::remote(error.type_name(), text, error.traceback())
                     : rpc::Error(error.kind(), text);
  post_failure(State::kProbing, effects);
}

void Epoch::post_failure(State next, CommitEffects& effects) {
  state_ = next;
  if (next == State::kAnnouncing) lasting_error_ = own_failure_;
  const std::string_view label = next == State::kProbing ? kProbeLabel : kFailureLabel;
  const wire::Post post{header(), fmt::format("{}{}", label, rank_), own_failure_};
  for (std::size_t rank = 0; rank < view_.members.size(); ++rank) {
    if (rank == rank_) continue;
    failure_posts_[effects.call(view_.members[rank], post, options_.timeout)] = rank;
  }
  on_failure_posted(effects);
}

void Epoch::on_failure_posted(CommitEffects& effects) {
  if (!failure_posts_.empty()) return;
  if (state_ == State::kProbing) return post_failure(State::kAnnouncing, effects);
  end(own_failure_->what(), effects);
}

void Epoch::on_call_failed(const rpc::Error& error, const std::string& reason,
                           CommitEffects& effects) {
  using enum rpc::ErrorKind;
  const rpc::ErrorKind kind = error.kind();
  if (kind == kEncode && state_ == State::kWorking) return fail(error, effects);
  if (kind == kTimeout || kind == kAuth || kind == kEncode) lasting_error_.emplace(kind, reason);
  end(reason, effects);
}

void Epoch::end(const std::string& reason, CommitEffects& effects) {
  state_ = State::kEnded;
  const rpc::Error ended(
      rpc::ErrorKind::kGroupChanged,
      fmt::format("epoch {} of the {} has ended: {}", view_.epoch, options_.group, reason));
  const rpc::Error error = lasting_error_.value_or(ended);
  if (coordinator_) coordinator_->end({rpc::ErrorKind::kGroupChanged, reason}, effects);
  for (const auto& [call, purpose] : coordinator_calls_) effects.add(effect::CancelCall{call});
  // This comes before the aborts, so that whoever learns of one finds the epoch over.
  effects.add(effect::EndEpoch{ended, error});
  for (const auto& [ticket, reduction] : running_) effects.add(effect::Abort{reduction, error});
  for (const auto& [reduction, outline] : proposed_) effects.add(effect::Abort{reduction, error});
  unresolved_ = {view_, tickets_held_, std::move(held_), ended};
}

}  // namespace oxcart
