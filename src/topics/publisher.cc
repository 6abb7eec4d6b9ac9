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

rpc::Error no_room() {
  return {rpc::ErrorKind::kOverloaded, "earlier values are still on their way to others"};
}

std::uint64_t host_of_member(const HostTree& tree, std::uint64_t member) {
  if (const auto host = tree.host_of(member)) return *host;
  throw rpc::Error(rpc::ErrorKind::kOther, "the subscriber has not joined the topic");
}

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

// However many subscribers there are, at most two values are on their way to them. Two more may go
// to subscribers that are much quicker than those which hold up the first two.
Publisher::Transfer Publisher::Topic::begin_transfer(std::uint64_t known_serial,
                                                     Duration last_fetch) {
  const TimePoint now = Clock::now();
  if (snapshot->bytes().size() <= kSmallValueBytes) return {version, snapshot, notice, now};

  std::erase_if(transfers, [](const Transfer& transfer) { return transfer.snapshot.expired(); });
  const bool is_quick = transfers.size() >= 2 && last_fetch < (now - transfers[1].began) / 2;
  const std::size_t places = is_quick ? 4 : 2;
  if (transfers.size() < places &&
      (transfers.empty() || transfers.back().version.serial != version.serial)) {
    transfers.push_back({version, snapshot, notice, now});
  }
  const Transfer& best = transfers[std::min(places, transfers.size()) - 1];
  const bool is_news = best.version.serial > known_serial || best.version.serial == version.serial;
  return is_news ? best : Transfer{};
}

void Publisher::Topic::remove_member(std::uint64_t member) {
  const std::uint64_t host = host_of_member(tree, member);
  joins.extract(member).mapped()->drop();
  tree.leave(member);
  answer_routes(host);
}

void Publisher::Topic::answer_routes(std::uint64_t host) {
  const TimePoint now = Clock::now();
  for (auto [at, end] = routes.equal_range(host); at != end;) {
    auto& [route, request] = at->second;
    if (!request->wanted(now) || tree.host_of(route.member) != host) {
      request->drop();
    } else if (const std::optional<wire::Source> source = tree.route(route, now)) {
      request->reply(wire::write(*source).payload());
    }
    at = request->answered() ? routes.erase(at) : std::next(at);
  }
}

Publisher::Publisher(bool has_relays) : id_(random_id()), has_relays_(has_relays) {}

std::map<std::string, TopicStats> Publisher::stats() {
  const Lock lock(mutex_);
  std::map<std::string, TopicStats> stats = meter_->read();
  for (const auto& [name, topic] : topics_) {
    if (topic.snapshot) stats[name].hosts = topic.tree.host_count();
  }
  return stats;
}

std::int64_t Publisher::publish(std::string_view peer, std::string_view name,
                                std::shared_ptr<const Snapshot> snapshot,
                                std::optional<std::int64_t> version) {
  Lock lock(mutex_);
  auto& [key, topic] = *topics_.try_emplace(std::string(name), has_relays_).first;
  const std::int64_t last = topic.version.number;
  if (version ? *version < last : last == std::numeric_limits<std::int64_t>::max()) {
    throw std::invalid_argument(
        fmt::format("the topic '{}' is at version {}, and versions never go back", name, last));
  }
  const std::int64_t number = version ? *version : last + 1;
  topic.version = {id_, topic.version.serial + 1, number};
  wire::Notice news{topic.version, snapshot->locator(), std::string(peer)};
  const std::size_t size = snapshot->bytes().size();
  if (size > kSmallValueBytes) news.offer = wire::Notice::Offer{wire::kTopicPieces, size};
  const wire::Packet notice = topic.notice = wire::write(news);
  meter_->add(key, &TopicStats::published);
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
  Topic& topic = topics_.try_emplace(poll.topic, has_relays_).first->second;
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

Publisher::Topic& Publisher::published(const std::string& name, std::uint64_t publisher_id) {
  check_topic(name);
  const auto found = topics_.find(name);
  if (found == topics_.end() || !found->second.snapshot || publisher_id != id_) {
    throw rpc::Error(rpc::ErrorKind::kNoSuchFunction,
                     fmt::format("the topic '{}' has no value to fetch", name));
  }
  return found->second;
}

void Publisher::serve(const wire::Fetch& fetch, std::unique_ptr<rpc::Request>& request) {
  const Lock lock(mutex_);
  const Duration last_fetch =
      fetch.speed ? std::chrono::nanoseconds(fetch.speed->last_fetch_nanoseconds) : Duration::max();
  const Transfer transfer =
      published(fetch.topic, id_)
          .begin_transfer(fetch.known.publisher_id == id_ ? fetch.known.serial : 0, last_fetch);
  const auto snapshot = transfer.snapshot.lock();
  if (!snapshot) return request->fail(no_room());
  const std::array blocks{snapshot->bytes()};
  meter_->add(fetch.topic, &TopicStats::bytes_served, blocks[0].size());
  request->reply({{}, transfer.notice.body, blocks, snapshot});
}

void Publisher::serve(const wire::Join& join, std::unique_ptr<rpc::Request>& request) {
  if (join.member == 0 || join.host == HostTree::kPublisher) throw_malformed("an id is 0");
  const Lock lock(mutex_);
  Topic& topic = published(join.topic, id_);
  if (topic.joins.contains(join.member)) topic.remove_member(join.member);
  topic.tree.join(join.member, join.host, request->caller());
  topic.joins.emplace(join.member, std::move(request));
}

void Publisher::serve(const wire::Route& route, std::unique_ptr<rpc::Request>& request) {
  const Lock lock(mutex_);
  Topic& topic = published(route.topic, route.known.publisher_id);
  const std::uint64_t host = host_of_member(topic.tree, route.member);
  const auto [first, end] = topic.routes.equal_range(host);
  const auto earlier = std::find_if(
      first, end, [&](const auto& held) { return held.second.route.member == route.member; });
  if (earlier != end) topic.routes.extract(earlier).mapped().request->drop();
  if (const std::optional<wire::Source> source = topic.tree.route(route, Clock::now())) {
    request->reply(wire::write(*source).payload());
  } else {
    topic.routes.emplace(host, HeldRoute{route, std::move(request)});
  }
}

void Publisher::serve(const wire::Have& have, std::unique_ptr<rpc::Request>& request) {
  const Lock lock(mutex_);
  Topic& topic = published(have.topic, have.version.publisher_id);
  const std::uint64_t host = host_of_member(topic.tree, have.member);
  if (have.version.serial > topic.version.serial) throw_malformed("no such value was published");
  topic.tree.on_have(have);
  topic.answer_routes(host);
  request->reply({});
}

void Publisher::serve(const wire::Pieces& pieces, std::unique_ptr<rpc::Request>& request) {
  const Lock lock(mutex_);
  Topic& topic = published(pieces.topic, pieces.known.publisher_id);
  PieceSender sender(pieces, request);
  for (const Transfer& transfer : topic.transfers) {
    const TopicValue value{transfer.version, transfer.snapshot.lock()};
    if (sender.resumes(value)) sender.begin(value);
  }
  if (!sender.value().snapshot) {
    const Transfer transfer = topic.begin_transfer(pieces.known.serial, pieces.last_took);
    sender.begin({transfer.version, transfer.snapshot.lock()});
  }
  if (!sender.value().snapshot) return sender.fail(no_room());
  topic.senders.push_back(std::move(sender));
  send_pieces(pieces.topic, topic);
}

void Publisher::send_pieces(const std::string& name, Topic& topic) {
  for (PieceSender& sender : topic.senders) {
    meter_->add(name, &TopicStats::bytes_served,
                sender.send(sender.value().snapshot->bytes().size()));
  }
  std::erase_if(topic.senders, [](PieceSender& sender) { return sender.is_over(); });
}

void Publisher::on_resumed() {
  const Lock lock(mutex_);
  for (auto& [name, topic] : topics_) send_pieces(name, topic);
}

void Publisher::on_abandoned() {
  const TimePoint now = Clock::now();
  const Lock lock(mutex_);
  for (auto& [name, topic] : topics_) {
    for (const auto& poll : topic.polls) {
      if (!poll->wanted(now)) poll->drop();
    }
    std::erase_if(topic.polls, [](const auto& poll) { return poll->answered(); });
    for (auto at = topic.joins.begin(); at != topic.joins.end();) {
      const auto& [member, join] = *at++;
      if (!join->wanted(now)) topic.remove_member(member);
    }
    for (const auto& [host, held] : topic.routes) {
      if (!held.request->wanted(now)) held.request->drop();
    }
    std::erase_if(topic.routes, [](const auto& entry) { return entry.second.request->answered(); });
    send_pieces(name, topic);
  }
  std::erase_if(topics_, [](const auto& entry) {
    return !entry.second.snapshot && entry.second.polls.empty();
  });
}

void Publisher::stop(const rpc::Error& reason) {
  const Lock lock(mutex_);
  const rpc::Error lost(rpc::ErrorKind::kPeerLost, reason.what());
  for (auto& [name, topic] : std::exchange(topics_, {})) {
    for (const auto& poll : topic.polls) poll->fail(lost);
    for (const auto& [member, join] : topic.joins) join->fail(lost);
    for (const auto& [host, held] : topic.routes) held.request->fail(lost);
    for (PieceSender& sender : topic.senders) sender.fail(lost);
  }
}

}  // namespace oxcart
