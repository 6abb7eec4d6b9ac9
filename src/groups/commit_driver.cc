#include "groups/commit_driver.h"

#include <exception>
#include <utility>
#include <variant>
#include <vector>

#include "oxcart/base/cases.h"
#include "runtime/background_error.h"

namespace oxcart {
namespace {

GroupFeatures features_of(const PeerOptions& options, const GroupSetup& setup) {
  return kExtendedGroup | (options.insecure && setup.can_use_gloo ? kInsecureGroup : 0);
}

}  // namespace

CommitDriver::CommitDriver(const GroupContext& group, GroupSetup setup, Events events)
    : group_(group),
      setup_(std::move(setup)),
      events_(std::move(events)),
      protocol_({.group = group.service,
                 .backend = setup_.backend_name,
                 .features = features_of(group.peer.options, setup_),
                 .timeout = group.peer.options.timeout,
                 .dead_after = group.peer.options.limits.dead_after,
                 .rules = group.peer.rules}) {}

// Events.

void CommitDriver::enter(const View& view, const Member& self) {
  protocol_.enter(view, self, group_.host(view), Clock::now());
  carry_out_effects();
}

void CommitDriver::leave(const std::string& reason) {
  protocol_.leave(reason, Clock::now());
  carry_out_effects();
  calls_.clear();
  setup_ = {};  // It may hold Python's objects, which should not wait for the group's last handle.
}

void CommitDriver::on_request(const std::shared_ptr<rpc::Request>& request,
                              wire::GroupRequest message) {
  if (auto* watch = std::get_if<wire::Watch>(&message)) mark_if_local(*watch, request->caller());
  const auto id = RequestId{++last_id_};
  const TimePoint now = Clock::now();
  requests_.emplace(id, request);
  protocol_.on_request(id, request->caller(), std::move(message), now);
  carry_out_effects();
  // The alarm that its abandonment set may have rung before this task ran.
  if (!request->wanted(now)) abandon(id);
}

void CommitDriver::mark_if_local(wire::Watch& watch, const std::string& caller) const {
  if (!watch.details) return;
  const rpc::LinkStats link = group_.peer.node->link(caller).value_or(rpc::LinkStats{});
  if (link.transport != "tcp" || link.own_host.empty() || link.own_host == watch.details->host) {
    watch.details->features |= kGroupOnOneHost;
  }
}

void CommitDriver::advance() {
  const TimePoint now = Clock::now();
  std::vector<RequestId> unwanted;
  for (const auto& [id, request] : requests_) {
    if (!request->wanted(now)) unwanted.push_back(id);
  }
  for (const RequestId id : unwanted) abandon(id);
  protocol_.advance(now);
  carry_out_effects();
}

void CommitDriver::abandon(RequestId request) {
  const auto found = requests_.extract(request);
  if (!found) return;
  protocol_.on_abandoned(request, Clock::now());
  found.mapped()->drop();
  carry_out_effects();
}

void CommitDriver::propose(const std::shared_ptr<Reduction>& reduction) {
  const auto id = ReductionId{++last_id_};
  reductions_.emplace(id, OpenReduction{reduction->promise, reduction});
  protocol_.propose(id, {reduction->key, reduction->op, reduction->outline, reduction->deadline},
                    Clock::now());
  carry_out_effects();
}

void CommitDriver::hold(std::uint64_t ticket, Promise::Outcome outcome) {
  reductions_.at(protocol_.hold(ticket)).outcome = std::move(outcome);
  carry_out_effects();
}

void CommitDriver::fail(const rpc::Error& error) {
  protocol_.fail(error, Clock::now());
  carry_out_effects();
}

void CommitDriver::on_call_failed(const rpc::Error& error, const std::string& reason) {
  protocol_.on_call_failed(error, reason, Clock::now());
  carry_out_effects();
}

void CommitDriver::end_epoch(const std::string& reason) {
  protocol_.end_epoch(reason, Clock::now());
  carry_out_effects();
}

// Effects.

void CommitDriver::carry_out_effects() {
  group_.executor->assert_current();
  while (std::optional<CommitEffects::Effect> effect = protocol_.take_effect()) {
    try {
      std::visit([this](auto& each) { carry_out(each); }, *effect);
    } catch (const std::exception& error) {
      // The system has refused memory or a thread. The effects that follow must still happen.
      group_.peer.log(rpc::LogLevel::kError, "in the {}: {}", group_.service, error.what());
      if (protocol_.has_epoch()) protocol_.end_epoch(error.what(), Clock::now());
    }
  }
  group_.executor->alarm_by(protocol_.next_deadline());
}

void CommitDriver::carry_out(const effect::StartCall& start) {
  try {
    const rpc::Future call =
        group_.peer.node->submit(start.to, ServiceRouter::function(start.verb, group_.service),
                                 start.packet.payload(), start.timeout);
    calls_.emplace(start.call, call);
    when_done(call, *group_.executor, [this, id = start.call](const rpc::Future& ended) {
      if (calls_.erase(id) == 0) return;  // It was cancelled.
      const rpc::Error* error = ended.error();
      protocol_.on_reply(
          id, error != nullptr ? CallOutcome(*error) : CallOutcome(wire::payload_of(ended.reply())),
          Clock::now());
      carry_out_effects();
    });
  } catch (const std::exception&) {
    protocol_.on_reply(start.call, BackgroundError::current().error, Clock::now());
  }
}

void CommitDriver::carry_out(const effect::CancelCall& cancel) {
  if (const auto call = calls_.extract(cancel.call)) call.mapped().cancel();
}

void CommitDriver::carry_out(const effect::Reply& reply) {
  if (const auto request = requests_.extract(reply.request)) {
    request.mapped()->reply(reply.packet.payload());
  }
}

void CommitDriver::carry_out(const effect::Refuse& refusal) {
  if (const auto request = requests_.extract(refusal.request)) {
    request.mapped()->fail(refusal.error);
  }
}

void CommitDriver::carry_out(const effect::Forward& forward) {
  const std::shared_ptr<rpc::Request> request = requests_.extract(forward.request).mapped();
  const Cases serve{
      [&](const wire::Post& post) {
        epoch_->deliver(post, request->message());
        return wire::Packet{};
      },
      [&](const auto& count) { return wire::write(sample_counter_.value().answer(count)); }};
  try {
    request->reply(std::visit(serve, forward.message).payload());
  } catch (const std::exception&) {
    request->fail(BackgroundError::current().error);
  }
}

void CommitDriver::carry_out(const effect::EnterView& entry) {
  if (!entry.view.is_quorate) return events_.on_view(entry.view, nullptr);
  epoch_ = std::make_shared<EpochHandle>(group_, *this, entry.view, entry.rank);
  if (entry.rank == 0) sample_counter_.emplace(entry.view.members.size());
  events_.on_view(entry.view, epoch_);
  epoch_->start(setup_);
}

void CommitDriver::carry_out(const effect::EndEpoch& end) {
  sample_counter_.reset();
  if (const std::shared_ptr<EpochHandle> epoch = std::exchange(epoch_, nullptr)) {
    epoch->close(end);
    events_.on_epoch_end(epoch->view(), end.reason);
  }
}

void CommitDriver::carry_out(const effect::Warn& warning) {
  group_.peer.log(rpc::LogLevel::kWarning, "{}", warning.message);
}

void CommitDriver::carry_out(effect::RunReduction& order) {
  const std::shared_ptr<Reduction> work = std::move(reductions_.at(order.reduction).work);
  epoch_->run(std::move(order), work);
}

void CommitDriver::carry_out(effect::Commit commit) {
  OpenReduction reduction = std::move(reductions_.extract(commit.reduction).mapped());
  reduction.promise->settle(std::move(reduction.outcome));
}

void CommitDriver::carry_out(const effect::Abort& abort) {
  reductions_.extract(abort.reduction).mapped().promise->settle(abort.error);
}

}  // namespace oxcart
