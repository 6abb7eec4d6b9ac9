#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "groups/agreement/in_doubt_resolver.h"
#include "groups/epoch_handle.h"
#include "groups/membership/broker_client.h"
#include "oxcart/backend.h"

namespace oxcart {

/// What is behind a `Group`: it follows the broker's views, with an `EpochHandle` for each that can
/// work. Any thread may use it.
class GroupService final : public BuiltinService,
                           public std::enable_shared_from_this<GroupService> {
 public:
  static std::shared_ptr<GroupService> join(PeerContext peer_context, std::string name,
                                            GroupSetup options);
  GroupService(PeerContext peer_context, std::string name, GroupSetup options);

  const PeerContext& peer_context() const { return peer_context_; }
  View view() const;
  /// How many members the next epoch is likely to have.
  std::size_t expected_size() const;
  /// Null if there is none of `size` members or more. Throws once none is to be expected. A member
  /// that the others have dismissed joins again.
  std::shared_ptr<EpochHandle> find_epoch(std::size_t size);
  std::shared_ptr<EpochHandle> await_epoch(std::size_t size, rpc::TimePoint until,
                                           rpc::Interrupt interrupt);
  /// As `await_epoch`, and until this member has its seat in it.
  void await_seat(std::size_t size, rpc::TimePoint until, rpc::Interrupt interrupt);
  /// In the present epoch or, for want of one, the next.
  TreeFuture reduce(const std::shared_ptr<Reduction>& reduction);
  void leave();

  /// Gives `key` a new owner, for which the members must start afresh if it has had one.
  std::uint64_t take_key(const std::string& key);
  bool owns_key(const std::string& key, std::uint64_t owner) const;

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) override;
  void on_abandoned() override { strand_->ring_by(rpc::Clock::now()); }
  void stop(const rpc::Error& reason) override;

 private:
  struct Early {
    std::string verb;
    std::shared_ptr<rpc::Request> request;
  };

  void check_not_inherited() const;
  // These two need the lock.
  bool has_epoch(std::size_t size) const;
  rpc::Error lack_of_members(std::size_t size) const;

  // On the strand.
  void advance();
  void enter(const View& view);
  void on_end(const EpochHandle& epoch, EpochHandle::Remains remains);
  void on_dismissal();
  void start_waiting();
  void route(const std::string& verb, const std::shared_ptr<rpc::Request>& request);
  void shut_down(const rpc::Error& reason);

  const PeerContext peer_context_;
  const std::string resident_;
  const std::size_t min_size_;
  const std::shared_ptr<Strand> strand_ = std::make_shared<Strand>();

  // The strand's.
  GroupSetup options_;
  BrokerClient broker_client_;
  InDoubtResolver in_doubt_;
  View last_worked_;
  std::deque<std::shared_ptr<Reduction>> waiting_;  // For an epoch.
  std::list<Early> early_;                          // Calls for a view that has yet to come.

  // Only the strand writes the first five.
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  View view_;
  std::shared_ptr<EpochHandle> epoch_;  // The latest, which may be over.
  std::optional<BackgroundError> trouble_;
  std::optional<rpc::Error> closed_;
  bool is_dismissed_ = false;  // Until the next view.
  std::map<std::string, std::uint64_t> owners_;
};

}  // namespace oxcart
