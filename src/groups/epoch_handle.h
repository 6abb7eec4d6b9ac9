#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "groups/agreement/coordinator.h"
#include "groups/collectives/reducer.h"
#include "groups/collectives/reduction.h"
#include "groups/inbox.h"
#include "groups/membership/view.h"
#include "oxcart/backend.h"
#include "runtime/peer_context.h"
#include "runtime/strand.h"

namespace oxcart {

/// One member's work with the others of one view.
///
/// A reduction is proposed to the coordinator, which compares all proposals and gives a ticket.
/// Then the data moves. Each member tells the coordinator that it holds the result, and hands that
/// over only once all do. So if any member has acted on a result, every member holds it.
class EpochHandle final : public ReducerContext, public std::enable_shared_from_this<EpochHandle> {
 public:
  struct Held {
    std::shared_ptr<Promise> promise;
    Promise::Outcome outcome;
  };

  /// What is left when an epoch has ended.
  struct Remains {
    rpc::Error error;
    std::uint64_t tickets_held;
    std::map<std::uint64_t, Held> in_doubt;  ///< By ticket. Other members may lack these.
  };

  struct Setting {
    PeerContext peer_context;
    std::shared_ptr<Strand> strand;
    std::string resident;  ///< The group's name on every member's peer.
    GroupSetup options;
    View last_worked;  ///< Of the last epoch in which this member held a result.
    std::function<void(const EpochHandle&, Remains)> on_end;  ///< Runs on the strand.
    std::function<void()> on_dismissal;  ///< Likewise, when the others go on without this member.
  };

  EpochHandle(Setting setting, View view, std::size_t rank);

  // For any thread.

  const View& view() const { return view_; }
  const PeerContext& peer_context() const override { return setting_.peer_context; }
  std::size_t rank() const override { return rank_; }
  std::size_t size() const override { return view_.members.size(); }
  std::string host() const override;
  bool is_over() const override { return is_over_.load(); }
  /// These two hold once this member has had a ticket.
  bool is_extended() const override { return (features_.load() & kExtendedGroup) != 0; }
  bool defaults_to_gloo() const override;
  void end(std::string reason);
  /// Ends the epoch over an error of this member's. If all the others still answer, the error is
  /// not of a loss, and a retry would meet it again. They then all get it, and not `kGroupChanged`.
  void fail(rpc::Error error) override;
  /// Settles once the coordinator has heard from this member, or the epoch has ended. Members that
  /// have a link to the coordinator can find each other through it, and so do without the broker.
  Promise& seating() const { return *seating_; }

  void send(std::span<const std::size_t> ranks, std::string_view label, const Tree& tree) override;
  std::optional<Promise::Outcome> send_outcome(std::span<const std::size_t> ranks,
                                               std::string_view label,
                                               const Promise::Outcome& outcome) override;
  TreeFuture receive(std::string_view label) override;
  Promise::Outcome await(std::string_view label) override;

  TreeFuture reduce(const std::shared_ptr<Reduction>& reduction);
  /// Reports members' samples, by rank. The future gives the total that the coordinator knows of.
  TreeFuture count(std::string_view key, std::uint64_t round,
                   const std::map<std::size_t, std::int64_t>& samples);
  /// The future gives 1 if this member is to join the round, and otherwise 0.
  TreeFuture report_share(std::string_view key, const ShareReport& report);
  void hold(std::uint64_t ticket, Promise::Outcome outcome) override;
  void await_reducer(rpc::TimePoint until) { reducer_.await_end(until); }

  // For the strand.

  void begin();
  void propose(const std::shared_ptr<Reduction>& reduction);
  /// The request's body has been read up to its rank.
  void on_request(std::string_view verb, const std::shared_ptr<rpc::Request>& request);
  void advance(rpc::TimePoint now);
  void end_now(const std::string& reason);

 private:
  void take_seat();
  void take_chair();
  GroupFeatures own_features() const;
  GroupFeatures features_of(rpc::Request& watch) const;
  void dismiss(std::size_t rank);
  void fail_now(const rpc::Error& error);
  /// Ends the epoch over a call that has failed.
  void end_over(const rpc::Error& error, const std::string& reason);
  std::string header() const;
  TreeFuture ask_coordinator(std::string verb, std::string body);
  /// `then` gets the call when it has ended. If it throws, that ends the epoch.
  void call_coordinator(std::string_view verb, const rpc::Payload& payload, rpc::Duration timeout,
                        std::function<void(const rpc::Future&)> then);
  /// Has the promise fail if the epoch ends first. False if it has ended already.
  bool track(const std::shared_ptr<Promise>& promise);
  void on_verdict(const std::shared_ptr<Reduction>& reduction, rpc::Message& verdict);
  /// `then` runs on the strand once all have the letter.
  void post_to(std::span<const std::size_t> ranks, std::string_view label, std::string_view head,
               rpc::Payload payload, const std::function<void()>& then = nullptr);
  void on_letter(rpc::Request& request);
  /// Runs `task` on the strand, which ends the epoch if it throws. If the group has been left,
  /// `promise` fails.
  void on_strand(const std::shared_ptr<Promise>& promise, std::function<void()> task);

  Setting setting_;
  const View view_;
  const std::size_t rank_;
  std::atomic<bool> is_over_{false};
  std::atomic<GroupFeatures> features_{0};
  const std::shared_ptr<Promise> seating_ = std::make_shared<Promise>();
  Inbox inbox_;
  Reducer reducer_;

  // The strand's.
  std::optional<Coordinator> coordinator_;
  std::optional<rpc::Error> ended_;
  bool has_failed_ = false;            // This member has begun to tell the others.
  std::optional<rpc::Error> failure_;  // For the work in flight to get at the end.
  std::list<rpc::Future> calls_;
  std::set<std::shared_ptr<Promise>> pending_;
  std::map<std::uint64_t, std::shared_ptr<Promise>> ticketed_;
  std::map<std::uint64_t, Held> held_;
  std::uint64_t tickets_held_ = 0;
};

}  // namespace oxcart
