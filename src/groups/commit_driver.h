#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "groups/agreement/commit_protocol.h"
#include "groups/epoch_handle.h"
#include "groups/sample_counter.h"

namespace oxcart {

/// Runs a member's `CommitProtocol` on a peer: it turns calls and the clock into events, and
/// carries out the effects. Only the group's executor may use it.
class CommitDriver {
 public:
  /// These run while it carries out effects, so they must not call it.
  struct Events {
    /// The epoch is null if the view is not quorate.
    std::function<void(const View&, std::shared_ptr<EpochHandle>)> on_view;
    std::function<void(const View&, const rpc::Error& reason)> on_epoch_end;
    std::function<void(const std::string& reason)> on_dismissal;
  };

  /// `group` must outlive it.
  CommitDriver(const GroupContext& group, GroupSetup setup, Events events);

  void enter(const View& view, const Member& self);
  void leave(const std::string& reason);
  void on_request(const std::shared_ptr<rpc::Request>& request, wire::GroupRequest message);
  /// Sees to deadlines and abandoned requests. It sets the executor's alarm when it is next needed.
  void advance();

  // These need an epoch that has not ended. See `Epoch`.
  void propose(const std::shared_ptr<Reduction>& reduction);
  void hold(std::uint64_t ticket, Promise::Outcome outcome);
  void fail(const rpc::Error& error);
  void on_call_failed(const rpc::Error& error, const std::string& reason);
  void end_epoch(const std::string& reason);

 private:
  // A reduction from its proposal to its commit or abort.
  struct OpenReduction {
    std::shared_ptr<Promise> promise;
    std::shared_ptr<Reduction> work;  // Until the reducer takes it.
    Promise::Outcome outcome{};       // Once it is held.
  };

  void mark_if_local(wire::Watch& watch, const std::string& caller) const;
  void abandon(RequestId request);
  /// It ends each event.
  void carry_out_effects();
  void carry_out(const effect::StartCall& start);
  void carry_out(const effect::CancelCall& cancel);
  void carry_out(const effect::Reply& reply);
  void carry_out(const effect::Refuse& refusal);
  void carry_out(const effect::Forward& forward);
  void carry_out(const effect::EnterView& entry);
  void carry_out(effect::EpochReady /*ready*/) { epoch_->ready().settle(Tree{}); }
  void carry_out(const effect::EndEpoch& end);
  void carry_out(const effect::Withdraw& withdrawal) { events_.on_dismissal(withdrawal.reason); }
  void carry_out(const effect::Warn& warning);
  void carry_out(effect::RunReduction& order);
  void carry_out(effect::Commit commit);
  void carry_out(const effect::Abort& abort);

  const GroupContext& group_;
  GroupSetup setup_;
  const Events events_;
  CommitProtocol protocol_;
  std::shared_ptr<EpochHandle> epoch_;
  std::optional<SampleCounter> sample_counter_;

  std::uint64_t last_id_ = 0;
  std::map<RequestId, std::shared_ptr<rpc::Request>> requests_;
  std::map<GroupCallId, rpc::Future> calls_;
  std::map<ReductionId, OpenReduction> reductions_;
};

}  // namespace oxcart
