#include "topics/publisher.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <utility>

#include "oxcart/tree/detail/bytes.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"

namespace oxcart {
namespace {

// A value of up to this size costs little more to send than the news of it.
constexpr std::size_t kSmallValueBytes = 256 << 10;
// A subscriber that is not back so long after a notice is taken to be slow, or gone.
constexpr rpc::Duration kTakenWithin = std::chrono::seconds(1);

}  // namespace

void check_topic(std::string_view topic) {
  constexpr std::size_t kLongest = 255;
  if (topic.empty() || topic.size() > kLongest) {
    throw std::invalid_argument(
        fmt::format("a topic's name must have 1 to {} bytes, not {}", kLongest, topic.size()));
  }
}

void Publisher::Topic::forget_those_gone(rpc::TimePoint now) {
  std::erase_if(told, [now](const auto& entry) { return entry.second + kTakenWithin < now; });
}

Publisher::Publisher() : life_(random_id()) {}

std::int64_t Publisher::publish(std::string_view peer, std::string_view name,
                                std::shared_ptr<const Snapshot> image,
                                std::optional<std::int64_t> version) {
  std::unique_lock lock(mutex_);
  Topic& topic = topics_[std::string(name)];
  const std::int64_t last = topic.stamp.version;
  if (version ? *version < last : last == std::numeric_limits<std::int64_t>::max()) {
    throw std::invalid_argument(
        fmt::format("the topic '{}' is at version {}, and versions never go back", name, last));
  }
  const TopicVersion stamp =
      topic.stamp = {life_, topic.stamp.serial + 1, version ? *version : last + 1};
  std::string notice;
  put(notice, stamp);
  put(notice, image->locator());
  put_string(notice, peer);
  topic.notice = notice;
  std::swap(topic.image, image);  // Freeing the old one takes time, so that waits for the unlock.
  const auto polls = std::exchange(topic.polls, {});
  const rpc::TimePoint now = rpc::Clock::now();
  topic.forget_those_gone(now);
  for (const auto& poll : polls) topic.told.emplace(poll->caller_key(), now);
  lock.unlock();
  for (const auto& poll : polls) poll->reply(note(notice));
  return stamp.version;
}

void Publisher::wait_for_subscribers() {
  const rpc::TimePoint limit = rpc::Clock::now() + kTakenWithin;
  std::unique_lock lock(mutex_);
  while (true) {
    rpc::TimePoint until;
    for (const auto& [name, topic] : topics_) {
      for (const auto& [key, time] : topic.told) until = std::max(until, time + kTakenWithin);
    }
    until = std::min(until, limit);
    if (rpc::Clock::now() >= until) return;
    polled_.wait_until(lock, until);
  }
}

void Publisher::on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) {
  try {
    answer(verb, request);
  } catch (const std::exception&) {
    request->fail(BackgroundError::current().error);
  }
}

void Publisher::answer(std::string_view verb, std::unique_ptr<rpc::Request>& request) {
  ByteReader in(request->message().body);
  const std::string name(in.take_string());
  const auto known = in.take<TopicVersion>();
  check_topic(name);

  const std::scoped_lock lock(mutex_);
  const auto found = topics_.find(name);
  Topic* topic = found != topics_.end() && found->second.image ? &found->second : nullptr;
  if (verb == "fetch" && topic != nullptr) {
    const rpc::Duration last_fetch =
        in.left() > 0 ? rpc::Duration(in.take<std::int64_t>()) : rpc::Duration::max();
    send_value(*topic, known.life == life_ ? known.serial : 0, last_fetch, *request);
  } else if (verb != "poll") {
    request->fail({rpc::ErrorKind::kNoSuchFunction, fmt::format("cannot {} '{}'", verb, name)});
  } else {
    answer_poll(topics_[name], known, request);
  }
}

void Publisher::answer_poll(Topic& topic, const TopicVersion& known,
                            std::unique_ptr<rpc::Request>& request) {
  const auto [first, end] = topic.told.equal_range(request->caller_key());
  if (first != end && known.life == life_) {
    topic.told.erase(std::prev(end));
    polled_.notify_all();
  }
  if (topic.image && (known.life != life_ || known.serial != topic.stamp.serial)) {
    const rpc::TimePoint now = rpc::Clock::now();
    if (known.life != life_) topic.forget_those_gone(now);
    topic.told.emplace(request->caller_key(), now);
    request->reply(note(topic.notice));
  } else {
    topic.polls.push_back(std::move(request));
  }
}

// Subscribers share two transfers, however many they are. Two more are for those that are much
// quicker than the ones that hold these up.
void Publisher::send_value(Topic& topic, std::uint64_t known_serial, rpc::Duration last_fetch,
                           rpc::Request& request) {
  const auto send = [&request](const std::shared_ptr<const Snapshot>& image,
                               std::string_view notice) {
    const std::array blocks{image->bytes()};
    request.reply({{}, notice, blocks, image});
  };
  if (topic.image->bytes().size() <= kSmallValueBytes) return send(topic.image, topic.notice);

  const rpc::TimePoint now = rpc::Clock::now();
  std::vector<Transfer>& transfers = topic.transfers;
  std::erase_if(transfers, [](const Transfer& transfer) { return transfer.image.expired(); });
  const bool is_quick = transfers.size() >= 2 && last_fetch < (now - transfers[1].began) / 2;
  const std::size_t places = is_quick ? 4 : 2;
  if (transfers.size() < places &&
      (transfers.empty() || transfers.back().serial != topic.stamp.serial)) {
    transfers.push_back({topic.stamp.serial, topic.image, topic.notice, now});
  }
  const Transfer& best = transfers[std::min(places, transfers.size()) - 1];
  const bool is_news = best.serial > known_serial || best.serial == topic.stamp.serial;
  if (const auto image = best.image.lock(); image && is_news) return send(image, best.notice);
  request.fail({rpc::ErrorKind::kOverloaded, "earlier values are still on their way to others"});
}

void Publisher::on_abandoned() {
  const rpc::TimePoint now = rpc::Clock::now();
  const std::scoped_lock lock(mutex_);
  for (auto& [name, topic] : topics_) {
    for (const auto& poll : topic.polls) {
      if (!poll->wanted(now)) poll->drop();
    }
    std::erase_if(topic.polls, [](const auto& poll) { return poll->answered(); });
  }
  std::erase_if(
      topics_, [](const auto& entry) { return !entry.second.image && entry.second.polls.empty(); });
}

void Publisher::stop(const rpc::Error& reason) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, topic] : std::exchange(topics_, {})) {
    for (const auto& poll : topic.polls) poll->fail({rpc::ErrorKind::kPeerLost, reason.what()});
  }
}

}  // namespace oxcart
