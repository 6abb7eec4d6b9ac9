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

#include "groups/view.h"
#include "oxcart/backend.h"
#include "peer/site.h"
#include "peer/strand.h"
#include "reduce/chair.h"
#include "reduce/inbox.h"
#include "reduce/reducer.h"
#include "reduce/reduction.h"

namespace oxcart {

/// One member's work with the others of one view.
///
/// A reduction is proposed to the chair, which compares all proposals and gives a ticket. Then the
/// data moves. Each member tells the chair that it holds the result, and hands that over only once
/// all do. So if any member has acted on a result, every member holds it.
class Epoch final : public Cohort, public std::enable_shared_from_this<Epoch> {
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
    Site site;
    std::shared_ptr<Strand> strand;
    std::string resident;  ///< The group's name on every member's peer.
    GroupSetup options;
    std::function<void(const Epoch&, Remains)> on_end;  ///< Runs on the strand.
  };

  Epoch(Setting setting, View view, std::size_t rank);

  // For any thread.

  const View& view() const { return view_; }
  const Site& site() const { return setting_.site; }
  std::size_t rank() const override { return rank_; }
  std::size_t size() const override { return view_.members.size(); }
  std::vector<std::size_t> others() const;
  std::string host() const override;
  bool is_over() const override { return is_over_.load(); }
  void end(std::string reason);
  /// Settles once the chair has heard from this member, or the epoch has ended. Members that have a
  /// link to the chair can find each other through it, and so do without the broker.
  Promise& seating() const { return *seating_; }

  void send(std::span<const std::size_t> ranks, std::string_view label, const Tree& tree) override;
  /// A tree that cannot be encoded is replaced by the error, which is also returned.
  std::optional<Promise::Outcome> send_outcome(std::span<const std::size_t> ranks,
                                               std::string_view label,
                                               const Promise::Outcome& outcome);
  TreeFuture receive(std::string_view label) override;
  /// Throws only if the epoch has ended.
  Promise::Outcome await(std::string_view label);

  TreeFuture reduce(const std::shared_ptr<Reduction>& reduction);
  /// Reports members' samples, by rank. The future gives the total that the chair knows of.
  TreeFuture count(std::string_view key, std::uint64_t round,
                   const std::map<std::size_t, std::int64_t>& samples);
  void hold(std::uint64_t ticket, Promise::Outcome outcome);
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
  std::string header() const;
  /// A call that fails, or a `then` that throws, ends the epoch.
  void call_chair(std::string_view verb, const rpc::Payload& payload, rpc::Duration timeout,
                  std::function<void(rpc::Message&)> then);
  /// Has the promise fail if the epoch ends first. False if it has ended already.
  bool track(const std::shared_ptr<Promise>& promise);
  void on_verdict(const std::shared_ptr<Reduction>& reduction, rpc::Message& verdict);
  void post_to(std::span<const std::size_t> ranks, std::string_view label, std::string_view head,
               rpc::Payload payload);
  void on_letter(rpc::Request& request);
  /// Runs `task` on the strand, which ends the epoch if it throws. If the group has been left,
  /// `promise` fails.
  void on_strand(const std::shared_ptr<Promise>& promise, std::function<void()> task);

  Setting setting_;
  const View view_;
  const std::size_t rank_;
  std::atomic<bool> is_over_{false};
  const std::shared_ptr<Promise> seating_ = std::make_shared<Promise>();
  Inbox inbox_;
  Reducer reducer_;

  // The strand's.
  std::optional<Chair> chair_;
  std::optional<rpc::Error> ended_;
  std::list<rpc::Future> calls_;
  std::set<std::shared_ptr<Promise>> pending_;
  std::map<std::uint64_t, std::shared_ptr<Promise>> ticketed_;
  std::map<std::uint64_t, Held> held_;
  std::uint64_t tickets_held_ = 0;
};

}  // namespace oxcart
