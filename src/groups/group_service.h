#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "groups/commit_driver.h"
#include "groups/epoch_handle.h"
#include "groups/membership/broker_client.h"
#include "oxcart/backend.h"
#include "oxcart/base/mutex.h"

namespace oxcart {

/// What is behind a `Group`. It follows the broker's views, passes them to the commit protocol, and
/// lets other threads find or wait for the present epoch. Any thread may use it.
class GroupService final : public BuiltinService {
 public:
  static std::shared_ptr<GroupService> join(PeerContext peer_context, const std::string& name,
                                            const GroupSetup& setup);
  GroupService(PeerContext peer_context, const std::string& name, const GroupSetup& setup);

  const PeerContext& peer_context() const { return group_.peer; }
  View view() const;
  /// How many members the next epoch is likely to have.
  std::size_t expected_size() const;
  /// Null if there is no epoch of `size` members or more. Throws once none is to be expected. A
  /// member that the others have dismissed joins again.
  std::shared_ptr<EpochHandle> find_epoch(std::size_t size);
  std::shared_ptr<EpochHandle> await_epoch(std::size_t size, TimePoint until, Interrupt interrupt);
  /// Like `await_epoch`, and also waits until this member has reached the epoch's coordinator.
  void await_coordinator(std::size_t size, TimePoint until, Interrupt interrupt);
  /// Reduces in the present epoch, or in the next if there is none.
  TreeFuture reduce(const std::shared_ptr<Reduction>& reduction);
  void leave();

  /// Gives `key` a new owner. If it has had one, the members must start afresh in a new epoch.
  std::uint64_t take_key(const std::string& key);
  bool owns_key(const std::string& key, std::uint64_t owner) const;

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) override;
  void on_abandoned() override { group_.executor->alarm_by(Clock::now()); }
  void stop(const rpc::Error& reason) override;

 private:
  void check_not_inherited() const;
  bool has_epoch(std::size_t size) const OXCART_REQUIRES(mutex_);
  bool has_lasting_error() const OXCART_REQUIRES(mutex_);
  rpc::Error not_ready(std::size_t size) const OXCART_REQUIRES(mutex_);

  // These run on the executor.
  void advance();
  void on_broker_view(const View& view);
  void on_broker_error(std::optional<BackgroundError> error);
  void on_view_entered(const View& view, std::shared_ptr<EpochHandle> epoch);
  void on_epoch_end(const View& view, const rpc::Error& reason);
  void on_dismissal(const std::string& reason);
  void propose_waiting();
  void shut_down(const rpc::Error& reason);

  const GroupContext group_;
  const std::size_t min_size_;

  BrokerClient broker_client_ OXCART_GUARDED_BY(*group_.executor);
  CommitDriver driver_ OXCART_GUARDED_BY(*group_.executor);
  // The reductions that wait for an epoch.
  std::deque<std::shared_ptr<Reduction>> waiting_ OXCART_GUARDED_BY(*group_.executor);

  mutable Mutex mutex_;
  ConditionVariable changed_;
  View view_ OXCART_GUARDED_BY(mutex_);
  std::shared_ptr<EpochHandle> epoch_ OXCART_GUARDED_BY(mutex_);  // The latest, which may be over.
  std::optional<BackgroundError> broker_error_ OXCART_GUARDED_BY(mutex_);
  std::optional<rpc::Error> closed_ OXCART_GUARDED_BY(mutex_);
  bool is_dismissed_ OXCART_GUARDED_BY(mutex_) = false;  // Until the next view.
  std::map<std::string, std::uint64_t> owners_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
