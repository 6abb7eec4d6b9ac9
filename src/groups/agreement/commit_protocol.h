#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "groups/agreement/effects.h"
#include "groups/agreement/epoch.h"
#include "groups/agreement/in_doubt_resolver.h"

namespace oxcart {

/// One member's side of a group's commit protocol, from view to view. It has an `Epoch` for the
/// present view, and an `InDoubtResolver` for what earlier ones have left.
///
/// It does no I/O and reads no clock. Each event adds to the queue of effects, which its driver
/// must then empty with `take_effect`. So the simulator runs the very code that peers do.
class CommitProtocol {
 public:
  explicit CommitProtocol(CommitOptions options)
      : options_(std::move(options)), resolver_(options_.timeout) {}
  CommitProtocol(const CommitProtocol&) = delete;
  CommitProtocol& operator=(const CommitProtocol&) = delete;

  std::optional<CommitEffects::Effect> take_effect() { return effects_.take(); }
  /// When `advance` is next needed. Any event may bring that forward.
  TimePoint next_deadline() const;
  bool has_epoch() const { return epoch_.has_value(); }

  /// The broker has given a new view. `host` is the IP address at which the others reach `self`.
  void enter(const View& view, const Member& self, std::string host, TimePoint now);
  /// Ends all work. No event may follow.
  void leave(const std::string& reason, TimePoint now);

  // These five need `has_epoch()`. See `Epoch`.
  void propose(ReductionId reduction, const Proposal& proposal, TimePoint now);
  ReductionId hold(std::uint64_t ticket) { return epoch_.value().hold(ticket, effects_); }
  void fail(const rpc::Error& error, TimePoint now);
  void on_call_failed(const rpc::Error& error, const std::string& reason, TimePoint now);
  void end_epoch(const std::string& reason, TimePoint now);

  /// Each request gets one `Reply`, `Refuse` or `Forward`, unless it is abandoned first.
  void on_request(RequestId request, std::string caller, wire::GroupRequest message, TimePoint now);
  /// The request's caller has cancelled it, has run out of time, or was lost.
  void on_abandoned(RequestId request, TimePoint now);
  void on_reply(GroupCallId call, const CallOutcome& outcome, TimePoint now);
  void advance(TimePoint now);

 private:
  struct EarlyRequest {
    RequestId request;
    std::string caller;
    wire::GroupRequest message;
  };

  void answer_recall(RequestId request, const std::string& caller, std::uint64_t view_id,
                     TimePoint now);
  void refuse_as_stale(RequestId request);
  /// It follows each event of the epoch's, and passes an ended one's results to the resolver.
  void retire_if_ended(TimePoint now);

  const CommitOptions options_;
  CommitEffects effects_;
  std::string name_;
  View view_;
  View last_worked_;  // The last view in which this member held a result.
  std::optional<Epoch> epoch_;
  InDoubtResolver resolver_;
  std::list<EarlyRequest> early_;  // They are for a view that has yet to come.
};

}  // namespace oxcart
