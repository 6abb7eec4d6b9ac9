#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "groups/agreement/batch_count.h"
#include "groups/agreement/features.h"
#include "oxcart/detail/tree_future.h"
#include "oxcart/group.h"
#include "oxcart/rpc/request.h"

namespace oxcart {

/// What a member says before it reduces. Its outline follows.
struct Proposal {
  std::string key;
  std::optional<ReduceOp> op;
  std::string backend;
  rpc::Duration adaptive_wait;
};

void put_proposal(std::string& out, const Proposal& proposal);

/// The coordinator's answer to proposals: `kOther` and a ticket and the merged outline, or another
/// kind and a message. Tickets put all of an epoch's reductions in one order.
using Verdict = rpc::ErrorKind;
/// In an extended epoch, this byte and the epoch's features come before a verdict of `kOther`.
inline constexpr char kFeaturesFollow = '\x80';

/// The duties of an epoch's oldest member. It answers each kind of call once all members have made
/// it. A request's body has been read up to what is particular to its kind. For one thread.
class Coordinator {
 public:
  using Call = std::shared_ptr<rpc::Request>;

  /// `newcomers` says, by rank, who has yet to take part in a reduction of this group.
  Coordinator(std::vector<std::string> names, std::vector<bool> newcomers, DecodeRules rules,
              GroupFeatures own)
      : names_(std::move(names)),
        newcomers_(std::move(newcomers)),
        rules_(rules),
        seats_(names_.size()) {
    seats_[0].features = own;
  }

  /// Answered only when the epoch ends. A member that stops waiting has ended it.
  void on_watch(std::size_t rank, Call call, GroupFeatures features, rpc::TimePoint now);
  void on_propose(std::size_t rank, const Call& call, rpc::TimePoint now);
  /// The member holds a reduction's result.
  void on_hold(std::size_t rank, const Call& call);
  /// Raises members' counts of samples for a round, and is answered at once with their total.
  void on_count(std::size_t rank, const Call& call);
  /// What an extended epoch has in the place of that. See `BatchCount`.
  void on_share(std::size_t rank, const Call& call);

  /// Fails the proposals that have waited too long. Returns when it is next needed.
  rpc::TimePoint expire(rpc::TimePoint now);
  /// The members that have since missed a second reduction in a row, and done nothing in between.
  std::vector<std::size_t> take_absentees() { return std::exchange(absentees_, {}); }
  std::optional<std::string> deserter(rpc::TimePoint now) const;
  void adjourn(const rpc::Error& error);

 private:
  struct Seat {
    Call watch;
    std::optional<GroupFeatures> features;
    std::vector<Call> early;  // Proposals that have overtaken the watch, and so its features.
    int misses = 0;
    rpc::TimePoint missed_at{};
  };

  struct PendingReduction {
    std::vector<Call> calls;
    std::vector<Proposal> proposals;
    rpc::TimePoint began;
    std::size_t came = 0;
    rpc::TimePoint deadline = rpc::kNever;
    std::string failure{};  // A verdict that has been given, for those who come late.
  };

  // The meetings of one key.
  struct Agenda {
    std::deque<PendingReduction> meetings;
    std::vector<std::size_t> attended;  // By rank: how many of them.
  };

  struct Count {
    std::uint64_t round = 0;
    std::vector<std::int64_t> samples;
  };

  void decide(PendingReduction& meeting);
  void time_out(const std::string& key, PendingReduction& meeting, rpc::TimePoint now);
  Tree merge(const PendingReduction& meeting) const;

  const std::vector<std::string> names_;
  const std::vector<bool> newcomers_;  // Until the first ticket.
  const DecodeRules rules_;
  std::vector<Seat> seats_;
  std::vector<std::size_t> absentees_;
  std::map<std::string, Agenda> agendas_;
  std::uint64_t next_ticket_ = 0;
  std::map<std::uint64_t, std::vector<Call>> holders_;
  std::map<std::string, Count> counts_;
  std::map<std::string, BatchCount> batches_;
};

}  // namespace oxcart
