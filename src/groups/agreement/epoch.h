#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "groups/agreement/coordinator.h"
#include "groups/agreement/effects.h"
#include "groups/agreement/in_doubt_resolver.h"
#include "groups/agreement/proposal.h"

namespace oxcart {

/// What the commit protocol needs to know of its member.
struct CommitOptions {
  std::string group;    ///< How messages name the group, such as "group 'all'".
  std::string backend;  ///< Members must agree on it.
  GroupFeatures features = kExtendedGroup;
  Duration timeout{};
  Duration dead_after{};
  DecodeRules rules{};
};

/// One member's side of the commit protocol during one view. It does no I/O.
///
/// A reduction is *proposed* to the coordinator, which compares all members' proposals and gives it
/// a ticket. Then it is *running*: the data moves. Then its result is *held*, which the member
/// tells the coordinator. It is committed only once all members hold it. So if any member has acted
/// on a result, every member holds it.
class Epoch {
 public:
  enum class State : std::uint8_t {
    kWorking,
    kProbing,     ///< This member has failed, and checks that all the others still answer.
    kAnnouncing,  ///< They do, so no member was lost. It tells them its error.
    kEnded,       ///< It takes no more events, and `unresolved` holds what is left.
  };

  /// `options` must outlive it. `host` is the IP address at which the others reach this member.
  Epoch(const CommitOptions& options, View view, std::size_t rank, const View& last_worked,
        std::string host, CommitEffects& effects);

  State state() const { return state_; }
  const View& view() const { return view_; }
  const UnresolvedResults& unresolved() const { return unresolved_.value(); }

  void propose(ReductionId reduction, const Proposal& proposal, TimePoint now,
               CommitEffects& effects);
  /// The data of that ticket has moved. Tickets are held in order. Returns whose ticket it is.
  ReductionId hold(std::uint64_t ticket, CommitEffects& effects);

  /// Ends the epoch over an error of this member's. If all the others still answer, a retry would
  /// meet the error again, so they all get it instead of `kGroupChanged`.
  void fail(const rpc::Error& error, CommitEffects& effects);
  /// Ends the epoch over a call to another member that has failed with `error`.
  void on_call_failed(const rpc::Error& error, const std::string& reason, CommitEffects& effects);
  void end(const std::string& reason, CommitEffects& effects);

  /// Takes any request but a `Recall`. Throws if it is to be refused.
  void on_request(RequestId request, std::string_view caller, wire::GroupRequest message,
                  TimePoint now, CommitEffects& effects);
  void on_abandoned(RequestId request, CommitEffects& effects);
  /// Ignores a call that is not its own.
  void on_reply(GroupCallId call, const CallOutcome& outcome, CommitEffects& effects);
  void advance(TimePoint now, CommitEffects& effects);
  TimePoint next_deadline() const { return coordinator_ ? coordinator_->next_deadline() : kNever; }

 private:
  struct CoordinatorCall {
    enum class Kind : std::uint8_t { kWatch, kGreet, kPropose, kHold };

    Kind kind;
    ReductionId reduction{};   // Of a proposal.
    std::uint64_t ticket = 0;  // Of a hold.
  };

  wire::Header header() const { return {view_.epoch, view_.id, rank_}; }
  const std::string& own_name() const { return view_.members[rank_].name; }
  Coordinator& coordinator();
  void on_coordinator_reply(const CoordinatorCall& call, const rpc::Payload& reply,
                            CommitEffects& effects);
  void on_verdict(ReductionId reduction, const wire::Verdict& verdict, CommitEffects& effects);
  void on_post(RequestId request, wire::Post post, CommitEffects& effects);
  /// Enters `kProbing` or `kAnnouncing`, and posts this member's error to the others.
  void post_failure(State next, CommitEffects& effects);
  void on_failure_posted(CommitEffects& effects);

  const CommitOptions& options_;
  const View view_;
  const std::size_t rank_;
  State state_ = State::kWorking;
  std::optional<Coordinator> coordinator_;  // On the oldest member.
  std::map<GroupCallId, CoordinatorCall> coordinator_calls_;

  // Each reduction is in one of these three. A proposal keeps the structure of its outline.
  std::map<ReductionId, Structure> proposed_;
  std::map<std::uint64_t, ReductionId> running_;
  std::map<std::uint64_t, ReductionId> held_;
  std::uint64_t tickets_held_ = 0;

  std::optional<rpc::Error> own_failure_;
  std::map<GroupCallId, std::size_t> failure_posts_;  // The ranks that have yet to answer.
  std::optional<rpc::Error> lasting_error_;           // For the work in flight to get at the end.
  std::optional<UnresolvedResults> unresolved_;
};

}  // namespace oxcart
