#include "group/fake_member.h"

#include <utility>
#include <variant>

#include "group/fake_broker.h"
#include "oxcart/base/cases.h"

namespace oxcart::rpc::simulator {
namespace {

// The body of a post.
struct Input {
  static void fields(auto& self, auto& io) { io.count(self.ticket).fixed(self.proposal); }

  std::uint64_t ticket;
  ReductionId proposal;
};

}  // namespace

FakeMember::FakeMember(World& world, CallNetwork& network, CommitLedger& ledger, FakePeer& peer,
                       const Workload& workload)
    : world_(world),
      network_(network),
      ledger_(ledger),
      peer_(peer),
      workload_(workload),
      protocol_({.group = "group",
                 .backend = "oxcart",
                 .timeout = CommitLedger::kTimeout,
                 .dead_after = CallNetwork::kDeadAfter}),
      status_{"group", {peer.name, world.random.next()}, workload.min_size} {
  peer_.handler = this;
  reconnect();
  for (std::uint64_t i = 0; i < workload.keys * workload.calls_per_key; ++i) {
    call_all_reduce(std::to_string(i % workload.keys));
  }
}

void FakeMember::later(Duration pause, std::function<void()> task) {
  network_.schedule(peer_, world_.now + pause, [this, task = std::move(task)] {
    if (!is_active()) return;
    task();
    carry_out_effects();
  });
}

RequestId FakeMember::call(const std::string& to, std::string_view verb, wire::Packet packet,
                           Duration timeout, CallNetwork::OnEnd on_end) {
  return network_.call(peer_, to, verb, std::move(packet), timeout,
                       [this, on_end = std::move(on_end)](const CallOutcome& outcome) {
                         if (!is_active()) return;
                         on_end(outcome);
                         carry_out_effects();
                       });
}

void FakeMember::leave() {
  peer_.handler = nullptr;
  hang_up();
  protocol_.leave("it has left", world_.now);
  carry_out_effects();
  require(keys_.empty() && requests_.empty(), "{} has left with work that hangs", peer_.name);
}

void FakeMember::end_epoch() {
  later({}, [this] {
    if (protocol_.has_epoch()) protocol_.end_epoch("its program wants a new one", world_.now);
  });
}

void FakeMember::mend() {
  stalled_until_ = {};
  is_reducer_broken_ = has_wrong_op_ = false;
}

// The driver.

void FakeMember::on_request(RequestId request, const std::string& caller, std::string_view verb,
                            const Payload& payload) {
  requests_.insert(request);
  protocol_.on_request(request, caller, wire::read_request<wire::GroupRequest>(verb, payload),
                       world_.now);
  carry_out_effects();
}

void FakeMember::on_abandoned(RequestId request) {
  if (requests_.erase(request) == 0) return;
  protocol_.on_abandoned(request, world_.now);
  carry_out_effects();
}

void FakeMember::carry_out_effects() {
  while (const auto effect = protocol_.take_effect()) carry_out(*effect);
  const TimePoint deadline = protocol_.next_deadline();
  if (deadline >= alarm_) return;
  alarm_ = deadline;
  later(deadline - world_.now, [this, deadline] {
    if (alarm_ != deadline) return;
    alarm_ = kNever;
    protocol_.advance(world_.now);
  });
}

void FakeMember::carry_out(const CommitEffects::Effect& effect) {
  const auto answer = [this](RequestId request, CallNetwork::Answer with) {
    if (requests_.erase(request) > 0) network_.answer(request, std::move(with));
  };
  const Cases cases{
      [this](const effect::StartCall& start) {
        calls_[start.call] = call(start.to, start.verb, start.packet, start.timeout,
                                  [this, id = start.call](const CallOutcome& outcome) {
                                    calls_.erase(id);
                                    protocol_.on_reply(id, outcome, world_.now);
                                  });
      },
      [this](const effect::CancelCall& cancel) {
        if (const auto call = calls_.extract(cancel.call)) network_.cancel(call.mapped());
      },
      [&](const effect::Reply& reply) { answer(reply.request, reply.packet); },
      [&](const effect::Refuse& refusal) { answer(refusal.request, refusal.error); },
      [&](const effect::Forward& forward) {
        const auto& post = std::get<wire::Post>(forward.message);
        const auto input = wire::read<Input>({{}, post.tree_body, {}});
        epoch_.value().exchanges[input.ticket].inputs[post.header.rank] = input.proposal;
        answer(forward.request, wire::Packet{});
        reduce_next();
      },
      [this](const effect::EnterView& entry) {
        entered_at_ = world_.now;
        if (entry.view.is_quorate) epoch_ = {entry.view, entry.rank};
        later({}, [this] { propose_waiting(); });
      },
      [](effect::EpochReady) {},
      [this](const effect::EndEpoch& end) {
        world_.trace("{}: {}", peer_.name, end.reason.what());
        const View ended = std::exchange(epoch_, std::nullopt).value().view;
        ledger_.on_epoch_end(ended, status_.member);
        if (ended.id != status_.view.id) return;
        status_.needs_new_view = true;
        if (attending_) ask();
      },
      [this](const effect::Withdraw&) {
        hang_up();
        is_dismissed_ = true;
      },
      [this](const effect::Warn& warning) { world_.trace("{}: {}", peer_.name, warning.message); },
      [this](const effect::RunReduction& run) {
        ledger_.on_ticket(run.reduction, run.ticket);
        Exchange& exchange = epoch_.value().exchanges[run.ticket];
        exchange.own = run.reduction;
        exchange.merged_outline = std::get<std::int64_t>(std::get<Value>(run.outline.leaves.at(0)));
        reduce_next();
      },
      [this](effect::Commit commit) {
        ledger_.on_commit(commit.reduction, status_.view, entered_at_);
        ++commits_;
        if (is_in(ledger_.view_id_of(commit.reduction))) ++epoch_->commits;
        on_ended(commit.reduction);
      },
      [this](const effect::Abort& abort) {
        ledger_.on_abort(abort.reduction, !is_active());
        on_ended(abort.reduction);
      }};
  std::visit(cases, effect);
}

// The program.

void FakeMember::call_all_reduce(const std::string& key) {
  const Duration stall = world_.now < stalled_until_ ? Duration(500ms) : Duration();
  later(stall + world_.random.up_to(workload_.longest_pause), [this, key] {
    if (world_.now < stalled_until_) return call_all_reduce(key);
    waiting_.push_back(key);
    if (std::exchange(is_dismissed_, false)) {
      status_.member.id = world_.random.next();
      reconnect();
    }
    propose_waiting();
  });
}

void FakeMember::propose_waiting() {
  for (; protocol_.has_epoch() && !waiting_.empty(); waiting_.pop_front()) {
    const std::string& key = waiting_.front();
    const ReductionId id = ledger_.on_propose(status_.view, status_.member, key);
    keys_.emplace(id, key);
    const auto op =
        std::exchange(has_wrong_op_, false) ? std::nullopt : std::optional(ReduceOp::kSum);
    const Tree outline{{}, {Value{static_cast<std::int64_t>(id)}}};
    protocol_.propose(id, {key, op, outline, world_.now + CommitLedger::kTimeout}, world_.now);
  }
}

void FakeMember::on_ended(ReductionId id) { call_all_reduce(keys_.extract(id).mapped()); }

// The broker's client.

void FakeMember::reconnect() {
  hang_up();
  later(50ms, [this] {
    if (!attending_ && !is_dismissed_) attend();
  });
}

void FakeMember::attend() {
  attending_ = call(FakeBroker::kName, wire::Attend::kVerb, wire::write(status_), Duration::max(),
                    [this](const CallOutcome&) { reconnect(); });
  ask();
}

void FakeMember::ask() {
  if (asking_) network_.cancel(*asking_);
  asking_ = call(FakeBroker::kName, wire::AskForView::kVerb, wire::write(status_), Duration::max(),
                 [this](const CallOutcome& outcome) {
                   if (std::holds_alternative<Error>(outcome)) return reconnect();
                   status_.enter(wire::read<View>(std::get<Payload>(outcome)));
                   ask();
                   protocol_.enter(status_.view, status_.member, "127.0.0.1", world_.now);
                 });
}

void FakeMember::hang_up() {
  for (std::optional<RequestId>* slot : {&attending_, &asking_}) {
    if (const auto call = std::exchange(*slot, std::nullopt)) network_.cancel(*call);
  }
}

// The reducer. Each member posts its input to all the others.

void FakeMember::reduce_next() {
  const View& view = epoch_.value().view;
  const std::uint64_t ticket = epoch_->next_ticket;
  Exchange& exchange = epoch_->exchanges[ticket];
  if (!exchange.own) return;
  if (!std::exchange(exchange.is_sent, true)) {
    if (std::exchange(is_reducer_broken_, false)) {
      return later({}, [this, id = view.id] {
        if (is_in(id)) protocol_.fail({ErrorKind::kOther, "its reducer broke"}, world_.now);
      });
    }
    exchange.inputs[epoch_->rank] = *exchange.own;
    const wire::Packet input = wire::write(Input{ticket, *exchange.own});
    const wire::Post post{{view.epoch, view.id, epoch_->rank}, "input", std::nullopt, input.body};
    for (const Member& member : view.members) {
      if (member == view.members[epoch_->rank]) continue;
      call(member.name, wire::Post::kVerb, wire::write(post), CommitLedger::kTimeout,
           [this, id = view.id](const CallOutcome& outcome) {
             const auto* error = std::get_if<Error>(&outcome);
             if (error != nullptr && is_in(id)) {
               protocol_.on_call_failed(*error, error->what(), world_.now);
             }
           });
    }
  }
  if (exchange.inputs.size() < view.members.size() || std::exchange(exchange.is_complete, true)) {
    return;
  }
  later(world_.random.up_to(workload_.longest_pause), [this, id = view.id, ticket] {
    if (is_in(id)) hold(ticket);
  });
}

void FakeMember::hold(std::uint64_t ticket) {
  const Exchange exchange = epoch_->exchanges.extract(ticket).mapped();
  CommitLedger::Result result;
  std::int64_t sum = 0;
  for (const auto& [rank, input] : exchange.inputs) {
    result.push_back(input);
    sum += static_cast<std::int64_t>(input);
  }
  // The coordinator has reduced the same ids, as plain numbers of the outlines.
  require(sum == exchange.merged_outline, "{} has an outline that mixes two reductions",
          peer_.name);
  require(protocol_.hold(ticket) == exchange.own, "{} holds another reduction's ticket",
          peer_.name);
  ledger_.on_hold(*exchange.own, std::move(result));
  ++epoch_->next_ticket;
  reduce_next();
}

}  // namespace oxcart::rpc::simulator
