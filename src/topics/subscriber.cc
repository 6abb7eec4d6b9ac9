#include "topics/subscriber.h"

#include <fmt/format.h>

#include <chrono>
#include <utility>

#include "codec/decoder.h"
#include "oxcart/tree/detail/bytes.h"
#include "runtime/waiting.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;

// How long one try to find a publisher lasts, after which a glob turns to its next match.
constexpr rpc::Duration kSearchFor = 1s;
constexpr rpc::Duration kPauseAfterError = 50ms;

}  // namespace

std::shared_ptr<Subscriber> Subscriber::start(PeerContext peer_context, std::string publisher,
                                              std::string topic) {
  rpc::check_pattern(publisher);
  check_topic(topic);
  auto self =
      std::make_shared<Subscriber>(std::move(peer_context), std::move(publisher), std::move(topic));
  const std::scoped_lock lock(self->mutex_);
  self->peer_context_.service_router->add(self->resident_name_, self);
  self->thread_ = std::thread([self] { self->follow(); });
  return self;
}

Subscriber::Subscriber(PeerContext peer_context, std::string publisher, std::string topic)
    : peer_context_(std::move(peer_context)),
      publisher_(std::move(publisher)),
      topic_(std::move(topic)),
      resident_name_(fmt::format("subscription {}", random_id())) {}

std::optional<Published<>> Subscriber::latest() {
  if (peer_context_.node->inherited()) peer_context_.node->check_open();
  std::unique_lock lock(mutex_);
  return image_ ? std::optional(hand_out(lock)) : std::nullopt;
}

Published<> Subscriber::wait(std::int64_t newer_than, rpc::TimePoint until,
                             rpc::Interrupt interrupt) {
  if (peer_context_.node->inherited()) peer_context_.node->check_open();
  std::unique_lock lock(mutex_);
  std::uint64_t life = life_awaited_;
  const auto has_news = [&] {
    if (life == 0) life = stamp_.life;
    return image_ && (stamp_.version > newer_than || stamp_.life != life);
  };
  const auto has_failed = [&] { return closed_ || (trouble_ && trouble_->is_lasting); };
  wait_until(changed_, lock, until, interrupt, [&] { return has_news() || has_failed(); });
  if (has_news()) {
    life_awaited_ = stamp_.life;
    return hand_out(lock);
  }
  if (closed_) throw rpc::Error(*closed_);
  if (has_failed()) std::rethrow_exception(trouble_->exception);
  throw timeout_error(fmt::format("no version of '{}' above {} came from '{}' in time", topic_,
                                  newer_than, publisher_),
                      trouble_);
}

Published<> Subscriber::hand_out(std::unique_lock<std::mutex>& lock) {
  const TopicVersion stamp = stamp_;
  const std::shared_ptr<const Snapshot> image = image_;
  if (life_awaited_ == 0) life_awaited_ = stamp.life;
  lock.unlock();
  return {stamp.version, decode(image->message(), peer_context_.rules)};
}

void Subscriber::close() {
  if (peer_context_.node->inherited()) return;
  peer_context_.service_router->remove(resident_name_, *this);
  stop({rpc::ErrorKind::kOther, fmt::format("the subscription to '{}' is closed", topic_)});
}

void Subscriber::discard() {
  if (peer_context_.node->inherited()) return;
  std::unique_lock lock(mutex_);
  keeps_last_ = false;
  lock.unlock();
  close();
}

void Subscriber::stop(const rpc::Error& reason) {
  std::unique_lock lock(mutex_);
  if (!closed_) closed_ = reason;
  lock.unlock();
  changed_.notify_all();
  std::call_once(joined_, [this] {
    if (thread_.joinable()) thread_.join();
  });
}

void Subscriber::follow() {
  while (true) {
    try {
      take_next();
    } catch (const std::exception&) {
      source_.clear();
      std::unique_lock lock(mutex_);
      trouble_ = BackgroundError::current();
      changed_.notify_all();
      if (changed_.wait_for(lock, kPauseAfterError, [this] { return closed_.has_value(); })) break;
    }
  }
  const std::scoped_lock lock(mutex_);
  try {
    if (image_) image_ = keeps_last_ ? image_->without_file() : nullptr;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The value stays in its file.
  }
}

void Subscriber::take_next() {
  const rpc::Message notice = ask("poll");
  ByteReader in(notice.body);
  auto stamp = in.take<TopicVersion>();
  const auto locator = in.take<Snapshot::Locator>();
  source_ = in.take_string();

  const std::optional<rpc::LinkStats> link = peer_context_.node->link(source_);
  std::shared_ptr<const Snapshot> image;
  if (link && link->transport != "tcp" && peer_context_.options.shared_memory) {
    image = Snapshot::open(locator);
  }
  if (!image || image->bytes().size() > peer_context_.options.limits.max_message_bytes) {
    image = fetch(stamp);
    if (!image) return;
  }
  known_ = stamp;

  const std::scoped_lock lock(mutex_);
  stamp_ = stamp;
  std::swap(image_, image);
  trouble_.reset();
  changed_.notify_all();
}

std::shared_ptr<const Snapshot> Subscriber::fetch(TopicVersion& stamp) {
  const rpc::TimePoint start = rpc::Clock::now();
  try {
    const rpc::Message value = ask("fetch");
    last_fetch_ = rpc::Clock::now() - start;
    if (value.blocks.size() != 1) throw_malformed("a topic's value is not one block");
    stamp = ByteReader(value.body).take<TopicVersion>();
    return Snapshot::from_bytes({value.blocks[0].data.get(), value.blocks[0].size});
  } catch (const rpc::Error& error) {
    if (error.kind() != rpc::ErrorKind::kOverloaded) throw;
  }
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kPauseAfterError, [this] { return closed_.has_value(); });
  return nullptr;
}

rpc::Message Subscriber::ask(std::string_view verb) {
  if (const std::scoped_lock lock(mutex_); closed_) throw rpc::Error(*closed_);
  std::string body;
  put_string(body, topic_);
  put(body, known_);
  if (verb == "fetch") put(body, std::int64_t{last_fetch_.count()});
  const rpc::Future call = peer_context_.node->submit(
      source_.empty() ? publisher_ : source_, ServiceRouter::function(verb, Publisher::kName),
      note(body), source_.empty() ? kSearchFor : rpc::Duration::max());
  call.on_done([self = shared_from_this()] {
    const std::scoped_lock lock(self->mutex_);
    self->changed_.notify_all();
  });
  while (!call.done()) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kSearchFor, [&] { return closed_ || call.done(); });
    const bool is_closed = closed_.has_value();
    lock.unlock();
    // A source that was lost just before the call would be waited for without end.
    if (is_closed || (!source_.empty() && !peer_context_.node->link(source_))) call.cancel();
  }
  return std::move(call.reply());
}

Subscription::~Subscription() {
  if (subscriber_) subscriber_->discard();
}

std::optional<Published<>> Subscription::latest_tree() const { return subscriber_->latest(); }

Published<> Subscription::wait_for_tree(std::int64_t newer_than, Deadline until) const {
  return subscriber_->wait(newer_than, until.time, until.interrupt);
}

void Subscription::close() {
  if (subscriber_) subscriber_->close();
}

}  // namespace oxcart
