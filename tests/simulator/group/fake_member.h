#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "group/call_network.h"
#include "group/commit_ledger.h"
#include "groups/agreement/commit_protocol.h"

namespace oxcart::rpc::simulator {

/// What all members of a group do alike.
struct Workload {
  std::uint64_t min_size;
  std::uint64_t keys;
  std::uint64_t calls_per_key;  ///< How many it keeps in flight.
  Duration longest_pause;       ///< Between calls, and between a reduction's data and its result.
};

/// A program that keeps calling `all_reduce`, over the production `CommitProtocol`. It stands in
/// for the driver, the broker's client and the reducer, whose data is the id of each member's
/// proposal.
class FakeMember final : public CallHandler {
 public:
  FakeMember(World& world, CallNetwork& network, CommitLedger& ledger, FakePeer& peer,
             const Workload& workload);

  FakePeer& peer() const { return peer_; }
  const View& view() const { return status_.view; }
  bool is_active() const { return peer_.is_alive && peer_.handler == this; }
  std::uint64_t commits() const { return commits_; }
  /// How many reductions of the epoch that it is in it has committed.
  std::uint64_t commits_in_view() const { return epoch_ ? epoch_->commits : 0; }
  /// Whether every call that it has made has ended.
  bool is_idle() const { return keys_.empty(); }

  void leave();
  /// Its program makes no new call until then.
  void stall_until(TimePoint time) { stalled_until_ = time; }
  void end_epoch();
  /// Its next reduction fails while the data moves.
  void break_reducer() { is_reducer_broken_ = true; }
  /// Its next proposal has another op than the others'.
  void use_wrong_op() { has_wrong_op_ = true; }
  /// Takes back the faults that have yet to strike, and ends a stall.
  void mend();

  void on_request(RequestId request, const std::string& caller, std::string_view verb,
                  const Payload& payload) override;
  void on_abandoned(RequestId request) override;

 private:
  // What its reducer has of one ticket.
  struct Exchange {
    std::optional<ReductionId> own;
    std::int64_t merged_outline = 0;
    bool is_sent = false;
    bool is_complete = false;
    std::map<std::size_t, ReductionId> inputs;  // By rank.
  };

  struct EpochWork {
    View view;
    std::size_t rank;
    std::uint64_t next_ticket = 0;
    std::uint64_t commits = 0;
    std::map<std::uint64_t, Exchange> exchanges{};
  };

  /// Runs `task` after a pause, and then the effects that it has.
  void later(Duration pause, std::function<void()> task);
  RequestId call(const std::string& to, std::string_view verb, wire::Packet packet,
                 Duration timeout, CallNetwork::OnEnd on_end);
  void carry_out_effects();
  void carry_out(const CommitEffects::Effect& effect);

  // The program.
  void call_all_reduce(const std::string& key);
  void propose_waiting();
  void on_ended(ReductionId id);
  // The broker's client.
  void attend();
  void ask();
  void hang_up();
  void reconnect();
  // The reducer.
  void reduce_next();
  void hold(std::uint64_t ticket);
  bool is_in(std::uint64_t view_id) const { return epoch_ && epoch_->view.id == view_id; }

  World& world_;
  CallNetwork& network_;
  CommitLedger& ledger_;
  FakePeer& peer_;
  const Workload workload_;
  CommitProtocol protocol_;
  TimePoint alarm_ = kNever;
  std::map<GroupCallId, RequestId> calls_;
  std::set<RequestId> requests_;

  MemberStatus status_;
  TimePoint entered_at_{};
  std::optional<RequestId> attending_;
  std::optional<RequestId> asking_;
  bool is_dismissed_ = false;

  std::optional<EpochWork> epoch_;
  std::deque<std::string> waiting_;  // The keys of the calls that wait for an epoch.
  std::map<ReductionId, std::string> keys_;
  std::uint64_t commits_ = 0;
  TimePoint stalled_until_{};
  bool is_reducer_broken_ = false;
  bool has_wrong_op_ = false;
};

}  // namespace oxcart::rpc::simulator
