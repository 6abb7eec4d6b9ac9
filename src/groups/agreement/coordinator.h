#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "codec/decoder.h"
#include "groups/agreement/effects.h"

namespace oxcart {

/// The duties of an epoch's oldest member. It answers a proposal once all members have made it, and
/// a `Hold` once all hold that result. It does no I/O.
///
/// A method that takes a request throws `EncodeError` if the request breaks the protocol.
class Coordinator {
 public:
  /// The members of `last_worked` have taken part in reductions before. The rest are newcomers.
  Coordinator(const View& view, const View& last_worked, DecodeRules rules, GroupFeatures own);

  /// The request is answered only when the epoch ends.
  void on_watch(RequestId request, const wire::Watch& watch, TimePoint now, CommitEffects& effects);
  void on_propose(RequestId request, wire::Propose proposal, TimePoint now, CommitEffects& effects);
  void on_hold(RequestId request, const wire::Hold& hold, CommitEffects& effects);
  /// The member is at work, so the reductions that it has missed no longer count against it.
  void on_activity(std::size_t rank) { members_[rank].misses = 0; }

  /// Refuses the proposals that have waited too long. Returns the ranks to dismiss: those that have
  /// now missed two reductions in a row.
  std::vector<std::size_t> expire(TimePoint now, CommitEffects& effects);
  TimePoint next_deadline() const;

  /// The rank whose `Watch` that request is, if any.
  std::optional<std::size_t> watcher(RequestId request) const;
  /// Fails every request that is still waiting.
  void end(const rpc::Error& error, CommitEffects& effects) const;

 private:
  using Requests = std::vector<std::optional<RequestId>>;  // By rank.

  struct Participant {
    bool is_newcomer = false;
    std::optional<RequestId> watch{};
    std::optional<GroupFeatures> features{};  // They come with its watch.
    std::vector<std::pair<RequestId, wire::Propose>> before_watch{};
    int misses = 0;
    TimePoint missed_at{};
  };

  // A reduction that some members have yet to propose.
  struct PendingReduction {
    enum class State : std::uint8_t { kGathering, kTimedOut };

    State state = State::kGathering;
    Requests requests;
    std::vector<wire::Propose> proposals;
    TimePoint began;
    TimePoint deadline = kNever;
    wire::Packet refusal{};  // Once it has timed out, this answers those who come late.
  };

  wire::Verdict decide(const PendingReduction& pending);
  Tree merge(const PendingReduction& pending) const;
  void time_out(const std::string& key, PendingReduction& pending, TimePoint now,
                std::vector<std::size_t>& dismissed, CommitEffects& effects);

  std::vector<std::string> names_;
  const DecodeRules rules_;
  std::vector<Participant> members_;
  // By key, oldest first. A member's proposal belongs to the first one that lacks it.
  std::map<std::string, std::deque<PendingReduction>> pending_;
  std::uint64_t next_ticket_ = 0;
  std::map<std::uint64_t, Requests> holders_;  // By ticket.
};

}  // namespace oxcart
