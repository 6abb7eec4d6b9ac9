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
#include "topics/messages.h"
#include "topics/snapshot.h"

namespace oxcart {

/// Throws `std::invalid_argument`.
void check_topic(std::string_view topic);

/// A peer's topics. Subscribers ask for each value, so a slow one costs nothing. One that cannot
/// open a snapshot fetches its bytes. A link holds a snapshot until it has sent it, so the number
/// of a topic's values that may be on their way is limited.
class Publisher final : public BuiltinService {
 public:
  static constexpr std::string_view kName = wire::kTopicService;

  Publisher();

  /// `peer` is this peer's name. Returns the version.
  std::int64_t publish(std::string_view peer, std::string_view name,
                       std::shared_ptr<const Snapshot> snapshot,
                       std::optional<std::int64_t> version);

  /// Gives subscribers a moment to take the values that they have just been told of.
  void wait_for_subscribers();

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) override;
  void on_abandoned() override;
  void stop(const rpc::Error& reason) override;

 private:
  struct Transfer {
    std::uint64_t serial;
    std::weak_ptr<const Snapshot> snapshot;
    wire::Packet notice;
    TimePoint began;
  };

  struct Topic {
    void forget_silent_subscribers(TimePoint now);

    TopicVersion version;
    std::shared_ptr<const Snapshot> snapshot;
    wire::Packet notice;
    std::vector<std::unique_ptr<rpc::Request>> polls;
    std::vector<Transfer> transfers;  // Oldest first.
    // When each subscriber that has yet to poll again was sent a notice, by its peer's key.
    std::multimap<const void*, TimePoint> notified;
  };

  void serve(const wire::Poll& poll, std::unique_ptr<rpc::Request>& request);
  void serve(const wire::Fetch& fetch, std::unique_ptr<rpc::Request>& request);
  static void send_value(Topic& topic, std::uint64_t known_serial, Duration last_fetch,
                         rpc::Request& request);
  /// When the last subscriber that was notified is due to poll again.
  TimePoint last_poll_due() const OXCART_REQUIRES(mutex_);

  const std::uint64_t id_;
  Mutex mutex_;
  ConditionVariable polled_;
  std::map<std::string, Topic, std::less<>> topics_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
