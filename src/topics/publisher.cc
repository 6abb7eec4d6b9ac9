#include "topics/publisher.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <utility>
#include <variant>

#include "oxcart/base/random.h"

namespace oxcart {
namespace {

// A value of up to this size costs little more to send than the news of it.
constexpr std::size_t kSmallValueBytes = 256 << 10;
// A subscriber that has not polled again this long after a notice is taken to be slow, or gone.
constexpr Duration kTakenWithin = std::chrono::seconds(1);

}  // namespace

void check_topic(std::string_view topic) {
  constexpr std::size_t kLongest = 255;
  if (topic.empty() || topic.size() > kLongest) {
    throw std::invalid_argument(
        fmt::format("a topic's name must have 1 to {} bytes, not {}", kLongest, topic.size()));
  }
}

void Publisher::Topic::forget_silent_subscribers(TimePoint now) {
  std::erase_if(notified, [now](const auto& entry) { return entry.second + kTakenWithin < now; });
}

Publisher::Publisher() : id_(random_id()) {}

std::int64_t Publisher::publish(std::string_view peer, std::string_view name,
                                std::shared_ptr<const Snapshot> snapshot,
                                std::optional<std::int64_t> version) {
  Lock lock(mutex_);
  Topic& topic = topics_[std::string(name)];
  const std::int64_t last = topic.version.number;
  if (version ? *version < last : last == std::numeric_limits<std::int64_t>::max()) {
    throw std::invalid_argument(
        fmt::format("the topic '{}' is at version {}, and versions never go back", name, last));
  }
  const std::int64_t number = version ? *version : last + 1;
  topic.version = {id_, topic.version.serial + 1, number};
  const wire::Packet notice = topic.notice =
      wire::write(wire::Notice{topic.version, snapshot->locator(), std::string(peer)});
  std::swap(topic.snapshot, snapshot);  // Freeing the old one is slow, so it follows the unlock.
  const auto polls = std::exchange(topic.polls, {});
  const TimePoint now = Clock::now();
  topic.forget_silent_subscribers(now);
  for (const auto& poll : polls) topic.notified.emplace(poll->caller_key(), now);
  lock.unlock();
  for (const auto& poll : polls) poll->reply(notice.payload());
  return number;
}

TimePoint Publisher::last_poll_due() const {
  TimePoint due;
  for (const auto& [name, topic] : topics_) {
    for (const auto& [key, time] : topic.notified) due = std::max(due, time + kTakenWithin);
  }
  return due;
}

void Publisher::wait_for_subscribers() {
  const TimePoint limit = Clock::now() + kTakenWithin;
  Lock lock(mutex_);
  for (TimePoint due = last_poll_due(); Clock::now() < std::min(due, limit);
       due = last_poll_due()) {
    polled_.wait_until(lock, std::min(due, limit),
                       [&]() OXCART_REQUIRES(mutex_) { return last_poll_due() != due; });
  }
}

void Publisher::on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) {
  std::visit([&](const auto& message) { serve(message, request); },
             wire::read_request<wire::TopicRequest>(verb, wire::payload_of(request->message())));
}

void Publisher::serve(const wire::Poll& poll, std::unique_ptr<rpc::Request>& request) {
  check_topic(poll.topic);
  const Lock lock(mutex_);
  Topic& topic = topics_[poll.topic];
  const bool is_new = poll.known.publisher_id != id_;
  const auto [first, end] = topic.notified.equal_range(request->caller_key());
  if (first != end && !is_new) {
    topic.notified.erase(std::prev(end));
    polled_.notify_all();
  }
  if (topic.snapshot && (is_new || poll.known.serial != topic.version.serial)) {
    const TimePoint now = Clock::now();
    if (is_new) topic.forget_silent_subscribers(now);
    topic.notified.emplace(request->caller_key(), now);
    request->reply(topic.notice.payload());
  } else {
    topic.polls.push_back(std::move(request));
  }
}

void Publisher::serve(const wire::Fetch& fetch, std::unique_ptr<rpc::Request>& request) {
  check_topic(fetch.topic);
  const Lock lock(mutex_);
  const auto found = topics_.find(fetch.topic);
  if (found == topics_.end() || !found->second.snapshot) {
    throw rpc::Error(rpc::ErrorKind::kNoSuchFunction,
                     fmt::format("the topic '{}' has no value to fetch", fetch.topic));
  }
  const Duration last_fetch =
      fetch.speed ? std::chrono::nanoseconds(fetch.speed->last_fetch_nanoseconds) : Duration::max();
  send_value(found->second, fetch.known.publisher_id == id_ ? fetch.known.serial : 0, last_fetch,
             *request);
}

// However many subscribers there are, at most two values are on their way to them. Two more may go
// to subscribers that are much quicker than those which hold up the first two.
void Publisher::send_value(Topic& topic, std::uint64_t known_serial, Duration last_fetch,
                           rpc::Request& request) {
  const auto send = [&request](const std::shared_ptr<const Snapshot>& snapshot,
                               const wire::Packet& notice) {
    const std::array blocks{snapshot->bytes()};
    request.reply({{}, notice.body, blocks, snapshot});
  };
  if (topic.snapshot->bytes().size() <= kSmallValueBytes) return send(topic.snapshot, topic.notice);

  const TimePoint now = Clock::now();
  std::vector<Transfer>& transfers = topic.transfers;
  std::erase_if(transfers, [](const Transfer& transfer) { return transfer.snapshot.expired(); });
  const bool is_quick = transfers.size() >= 2 && last_fetch < (now - transfers[1].began) / 2;
  const std::size_t places = is_quick ? 4 : 2;
  if (transfers.size() < places &&
      (transfers.empty() || transfers.back().serial != topic.version.serial)) {
    transfers.push_back({topic.version.serial, topic.snapshot, topic.notice, now});
  }
  const Transfer& best = transfers[std::min(places, transfers.size()) - 1];
  const bool is_news = best.serial > known_serial || best.serial == topic.version.serial;
  if (const auto snapshot = best.snapshot.lock(); snapshot && is_news)
    return send(snapshot, best.notice);
  request.fail({rpc::ErrorKind::kOverloaded, "earlier values are still on their way to others"});
}

void Publisher::on_abandoned() {
  const TimePoint now = Clock::now();
  const Lock lock(mutex_);
  for (auto& [name, topic] : topics_) {
    for (const auto& poll : topic.polls) {
      if (!poll->wanted(now)) poll->drop();
    }
    std::erase_if(topic.polls, [](const auto& poll) { return poll->answered(); });
  }
  std::erase_if(topics_, [](const auto& entry) {
    return !entry.second.snapshot && entry.second.polls.empty();
  });
}

void Publisher::stop(const rpc::Error& reason) {
  const Lock lock(mutex_);
  for (const auto& [name, topic] : std::exchange(topics_, {})) {
    for (const auto& poll : topic.polls) poll->fail({rpc::ErrorKind::kPeerLost, reason.what()});
  }
}

}  // namespace oxcart
