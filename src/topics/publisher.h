#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/base/mutex.h"
#include "runtime/service_router.h"
#include "topics/host_tree.h"
#include "topics/messages.h"
#include "topics/meter.h"
#include "topics/pieces.h"
#include "topics/snapshot.h"

namespace oxcart {

/// Throws `std::invalid_argument`.
void check_topic(std::string_view topic);

/// A peer's topics. Subscribers ask for each value, so a slow one costs nothing. One that cannot
/// open a snapshot fetches its bytes, or for a large one asks where to get them. A link holds a
/// snapshot until it has sent it, so the number of a topic's values that may be on their way is
/// limited.
class Publisher final : public BuiltinService {
 public:
  static constexpr std::string_view kName = wire::kTopicService;

  /// With `has_relays`, hosts pass large values on to each other.
  explicit Publisher(bool has_relays);

  const std::shared_ptr<TopicMeter>& meter() const { return meter_; }
  std::map<std::string, TopicStats> stats();

  /// `peer` is this peer's name. Returns the version.
  std::int64_t publish(std::string_view peer, std::string_view name,
                       std::shared_ptr<const Snapshot> snapshot,
                       std::optional<std::int64_t> version);

  /// Gives subscribers a moment to take the values that they have just been told of.
  void wait_for_subscribers();

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) override;
  void on_abandoned() override;
  void on_resumed() override;
  void stop(const rpc::Error& reason) override;

 private:
  struct Transfer {
    TopicVersion version;
    std::weak_ptr<const Snapshot> snapshot;
    wire::Packet notice;
    TimePoint began;
  };

  struct HeldRoute {
    wire::Route route;
    std::unique_ptr<rpc::Request> request;
  };

  struct Topic {
    explicit Topic(bool has_relays) : tree(has_relays) {}

    /// The value that a fetch gets now. It has no snapshot if there is no room for one.
    Transfer begin_transfer(std::uint64_t known_serial, Duration last_fetch);
    void remove_member(std::uint64_t member);
    void answer_routes(std::uint64_t host);
    void forget_silent_subscribers(TimePoint now);

    TopicVersion version;
    std::shared_ptr<const Snapshot> snapshot;
    wire::Packet notice;
    std::vector<std::unique_ptr<rpc::Request>> polls;
    std::vector<Transfer> transfers;  // Oldest first.
    // When each subscriber that has yet to poll again was sent a notice, by its peer's key.
    std::multimap<const void*, TimePoint> notified;

    HostTree tree;
    std::map<std::uint64_t, std::unique_ptr<rpc::Request>> joins;  // By member.
    std::multimap<std::uint64_t, HeldRoute> routes;                // By host.
    std::vector<PieceSender> senders;
  };

  void serve(const wire::Poll& poll, std::unique_ptr<rpc::Request>& request);
  void serve(const wire::Fetch& fetch, std::unique_ptr<rpc::Request>& request);
  void serve(const wire::Join& join, std::unique_ptr<rpc::Request>& request);
  void serve(const wire::Route& route, std::unique_ptr<rpc::Request>& request);
  void serve(const wire::Have& have, std::unique_ptr<rpc::Request>& request);
  void serve(const wire::Pieces& pieces, std::unique_ptr<rpc::Request>& request);
  void send_pieces(const std::string& name, Topic& topic);
  /// Throws unless the topic has a value, and `publisher_id` is this publisher's.
  Topic& published(const std::string& name, std::uint64_t publisher_id) OXCART_REQUIRES(mutex_);
  /// When the last subscriber that was notified is due to poll again.
  TimePoint last_poll_due() const OXCART_REQUIRES(mutex_);

  const std::uint64_t id_;
  const bool has_relays_;
  const std::shared_ptr<TopicMeter> meter_ = std::make_shared<TopicMeter>();
  Mutex mutex_;
  ConditionVariable polled_;
  std::map<std::string, Topic, std::less<>> topics_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
