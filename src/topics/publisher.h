#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/service_router.h"
#include "topics/snapshot.h"

namespace oxcart {

/// Tells one value of a topic from all others.
struct TopicVersion {
  std::uint64_t life = 0;  ///< Of the publisher.
  std::uint64_t serial = 0;
  std::int64_t version = 0;
};

/// Throws `std::invalid_argument`.
void check_topic(std::string_view topic);

/// A peer's topics. Subscribers ask, so a slow one costs nothing: "poll" is answered once there is
/// a value that the caller lacks, and "fetch" gives its bytes to one that cannot open the image.
/// A link holds a value until it has sent it, so only a few of a topic's may be on their way.
class Publisher final : public BuiltinService {
 public:
  static constexpr std::string_view kName = "topics";

  Publisher();

  /// `peer` is this peer's name. Returns the version.
  std::int64_t publish(std::string_view peer, std::string_view name,
                       std::shared_ptr<const Snapshot> image, std::optional<std::int64_t> version);

  /// Gives subscribers a moment to take the values that they have just been told of.
  void wait_for_subscribers();

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) override;
  void on_abandoned() override;
  void stop(const rpc::Error& reason) override;

 private:
  struct Transfer {
    std::uint64_t serial;
    std::weak_ptr<const Snapshot> image;
    std::string notice;
    rpc::TimePoint began;
  };

  struct Topic {
    void forget_those_gone(rpc::TimePoint now);

    TopicVersion stamp;
    std::shared_ptr<const Snapshot> image;
    std::string notice;
    std::vector<std::unique_ptr<rpc::Request>> polls;
    std::vector<Transfer> transfers;  // Oldest first.
    // When each subscriber that has yet to poll again was sent a notice, by its peer's key.
    std::multimap<const void*, rpc::TimePoint> told;
  };

  void answer(std::string_view verb, std::unique_ptr<rpc::Request>& request);
  void answer_poll(Topic& topic, const TopicVersion& known, std::unique_ptr<rpc::Request>& request);
  static void send_value(Topic& topic, std::uint64_t known_serial, rpc::Duration last_fetch,
                         rpc::Request& request);

  const std::uint64_t life_;
  std::mutex mutex_;
  std::condition_variable polled_;
  std::map<std::string, Topic, std::less<>> topics_;
};

}  // namespace oxcart
