#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "groups/agreement/effects.h"
#include "groups/collectives/reducer.h"
#include "groups/collectives/reducer_context.h"
#include "groups/collectives/reduction.h"
#include "groups/inbox.h"
#include "groups/membership/view.h"
#include "runtime/peer_context.h"

namespace oxcart {

class CommitDriver;

/// What the parts of one member of a group share.
struct GroupContext {
  /// The IP address at which the members of `view` reach this host.
  std::string host(const View& view) const;

  PeerContext peer;
  std::string service;  ///< The group's name on every member's peer.
  std::string broker;
  std::shared_ptr<SerialExecutor> executor;
};

/// One epoch of a group, for the threads that work in it: the reducer's and an accumulator's. It
/// carries their messages to other members, and passes the rest to the group's executor. They may
/// keep it after the epoch and the group have ended.
class EpochHandle final : public ReducerContext, public std::enable_shared_from_this<EpochHandle> {
 public:
  /// `driver` must outlive the executor's tasks.
  EpochHandle(GroupContext group, CommitDriver& driver, View view, std::size_t rank);

  // For any thread.

  const View& view() const { return view_; }
  const PeerContext& peer_context() const override { return group_.peer; }
  std::size_t rank() const override { return rank_; }
  std::size_t size() const override { return view_.members.size(); }
  std::string host() const override { return group_.host(view_); }
  bool is_over() const override { return is_over_.load(); }
  bool is_extended() const override { return (features_.load() & kExtendedGroup) != 0; }
  bool defaults_to_gloo() const override;
  /// It settles once this member has reached the coordinator, or the epoch has ended.
  Promise& ready() const { return *ready_; }

  TreeFuture reduce(const std::shared_ptr<Reduction>& reduction);
  void hold(std::uint64_t ticket, Promise::Outcome outcome) override;
  void fail(rpc::Error error) override;
  void end(std::string reason);
  void await_reducer(TimePoint until) { reducer_.await_end(until); }

  void send(std::span<const std::size_t> ranks, std::string_view label, const Tree& tree) override;
  std::optional<Promise::Outcome> send_outcome(std::span<const std::size_t> ranks,
                                               std::string_view label,
                                               const Promise::Outcome& outcome) override;
  TreeFuture receive(std::string_view label) override;
  Promise::Outcome await(std::string_view label) override;

  /// Tells the coordinator's `SampleCounter` of members' samples, by rank. The future gives the
  /// total that it knows of.
  TreeFuture count(std::string_view key, std::uint64_t round,
                   const std::map<std::size_t, std::int64_t>& samples);
  /// Likewise, in an extended epoch. The future gives 1 if this member is to join the round, or 0.
  TreeFuture report_share(std::string_view key, const ShareReport& report);

  // For the driver, on the executor.

  void start(const GroupSetup& setup);
  void run(effect::RunReduction order, const std::shared_ptr<Reduction>& reduction);
  /// `message` is the one that `post` was read from.
  void deliver(const wire::Post& post, rpc::Message& message);
  void close(const effect::EndEpoch& end);

 private:
  wire::Header header() const { return {view_.epoch, view_.id, rank_}; }
  /// `tree` is what follows the fields of `post`.
  void post_to(std::span<const std::size_t> ranks, const wire::Post& post, rpc::Payload tree);
  template <typename Request>
  TreeFuture ask_coordinator(Request request);
  void on_answer(const std::shared_ptr<Promise>& promise, const rpc::Future& call);
  /// Runs `task` on the executor if the epoch lasts until then, and otherwise fails `promise`. A
  /// task that throws ends the epoch.
  void in_epoch(const std::shared_ptr<Promise>& promise, std::function<void()> task);

  const GroupContext group_;
  CommitDriver& driver_;
  const View view_;
  const std::size_t rank_;
  std::atomic<bool> is_over_{false};
  std::atomic<GroupFeatures> features_{0};
  const std::shared_ptr<Promise> ready_ = std::make_shared<Promise>();
  Inbox inbox_;
  Reducer reducer_;

  std::optional<rpc::Error> ended_ OXCART_GUARDED_BY(*group_.executor);
  // The questions that the coordinator has yet to answer, with their calls.
  std::map<std::shared_ptr<Promise>, std::optional<rpc::Future>> questions_
      OXCART_GUARDED_BY(*group_.executor);
};

}  // namespace oxcart
