#include "groups/agreement/commit_protocol.h"

#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <variant>

#include "runtime/background_error.h"

namespace oxcart {

TimePoint CommitProtocol::next_deadline() const {
  return std::min(resolver_.next_deadline(), epoch_ ? epoch_->next_deadline() : kNever);
}

void CommitProtocol::enter(const View& view, const Member& self, std::string host, TimePoint now) {
  if (epoch_) end_epoch(describe_change(view_, view), now);
  name_ = self.name;
  view_ = view;
  const std::size_t rank = view.rank_of(self).value();
  effects_.add(effect::EnterView{view, rank});
  if (view.is_quorate) {
    epoch_.emplace(options_, view, rank, last_worked_, std::move(host), effects_);
  }
  resolver_.on_view(view, self, now, effects_);
  for (auto& [request, caller, message] : std::exchange(early_, {})) {
    on_request(request, std::move(caller), std::move(message), now);
  }
}

void CommitProtocol::leave(const std::string& reason, TimePoint now) {
  if (epoch_) end_epoch(reason, now);
  resolver_.give_up(effects_);
  for (const EarlyRequest& early : std::exchange(early_, {})) {
    effects_.add(effect::Refuse{early.request, {rpc::ErrorKind::kGroupChanged, reason}});
  }
}

void CommitProtocol::propose(ReductionId reduction, const Proposal& proposal, TimePoint now) {
  epoch_.value().propose(reduction, proposal, now, effects_);
  retire_if_ended(now);
}

void CommitProtocol::fail(const rpc::Error& error, TimePoint now) {
  epoch_.value().fail(error, effects_);
  retire_if_ended(now);
}

void CommitProtocol::on_call_failed(const rpc::Error& error, const std::string& reason,
                                    TimePoint now) {
  epoch_.value().on_call_failed(error, reason, effects_);
  retire_if_ended(now);
}

void CommitProtocol::end_epoch(const std::string& reason, TimePoint now) {
  epoch_.value().end(reason, effects_);
  retire_if_ended(now);
}

void CommitProtocol::on_request(RequestId request, std::string caller, wire::GroupRequest message,
                                TimePoint now) {
  const wire::Header header = std::visit([](const auto& each) { return each.header; }, message);
  if (header.epoch > view_.epoch) {
    early_.push_back({request, std::move(caller), std::move(message)});
  } else if (std::holds_alternative<wire::Recall>(message)) {
    answer_recall(request, caller, header.view_id, now);
  } else if (!epoch_ || header.view_id != view_.id) {
    refuse_as_stale(request);
  } else {
    try {
      epoch_->on_request(request, caller, std::move(message), now, effects_);
    } catch (const std::exception&) {
      effects_.add(effect::Refuse{request, BackgroundError::current().error});
    }
    retire_if_ended(now);
  }
}

void CommitProtocol::answer_recall(RequestId request, const std::string& caller,
                                   std::uint64_t view_id, TimePoint now) {
  // The answer must be final, so this member may hold no more results of that epoch.
  if (epoch_ && view_id == view_.id) end_epoch(fmt::format("'{}' has moved on", caller), now);
  // Every member of an epoch with a result has proposed in it. So a peer that knows nothing of it
  // only bears the name of one of them, and must not say that the result is lacking.
  const std::optional<std::uint64_t> held = resolver_.tickets_held(view_id);
  if (!held) return refuse_as_stale(request);
  effects_.add(effect::Reply{request, wire::write(wire::Count{*held})});
}

void CommitProtocol::refuse_as_stale(RequestId request) {
  effects_.add(effect::Refuse{
      request, {rpc::ErrorKind::kGroupChanged, fmt::format("'{}' has moved on", name_)}});
}

void CommitProtocol::on_abandoned(RequestId request, TimePoint now) {
  early_.remove_if([request](const EarlyRequest& early) { return early.request == request; });
  if (epoch_) epoch_->on_abandoned(request, effects_);
  retire_if_ended(now);
}

void CommitProtocol::on_reply(GroupCallId call, const CallOutcome& outcome, TimePoint now) {
  if (epoch_) epoch_->on_reply(call, outcome, effects_);
  retire_if_ended(now);
  resolver_.on_reply(call, outcome, now, effects_);
}

void CommitProtocol::advance(TimePoint now) {
  if (epoch_) epoch_->advance(now, effects_);
  resolver_.advance(now, effects_);
}

void CommitProtocol::retire_if_ended(TimePoint now) {
  if (!epoch_ || epoch_->state() != Epoch::State::kEnded) return;
  if (epoch_->unresolved().tickets_held > 0) last_worked_ = epoch_->view();
  resolver_.add(epoch_->unresolved(), now);
  epoch_.reset();
}

}  // namespace oxcart
