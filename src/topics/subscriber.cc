#include "topics/subscriber.h"

#include <fmt/format.h>

#include <chrono>
#include <exception>
#include <new>
#include <utility>

#include "codec/decoder.h"
#include "oxcart/rpc/names.h"
#include "topics/publisher.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;

// How long one try to find a publisher lasts, after which a glob turns to its next match.
constexpr Duration kSearchFor = 1s;
constexpr Duration kPauseAfterError = 50ms;

}  // namespace

std::shared_ptr<Subscriber> Subscriber::start(PeerContext peer_context, std::string publisher,
                                              std::string topic,
                                              std::shared_ptr<TopicMeter> meter) {
  rpc::check_pattern(publisher);
  check_topic(topic);
  auto self = std::make_shared<Subscriber>(std::move(peer_context), std::move(publisher),
                                           std::move(topic), std::move(meter));
  self->peer_context_.add_service(self->service_name_, self, self->executor_,
                                  [self] { self->check_source(); });
  self->executor_.post([self] { self->poll(); });
  return self;
}

Subscriber::Subscriber(PeerContext peer_context, std::string publisher, std::string topic,
                       std::shared_ptr<TopicMeter> meter)
    : peer_context_(std::move(peer_context)),
      publisher_(std::move(publisher)),
      topic_(std::move(topic)),
      meter_(std::move(meter)),
      relay_(topic_, meter_),
      download_({peer_context_, topic_, id_, executor_, relay_, *meter_},
                {.on_value = [this](TopicValue value) { accept(std::move(value)); },
                 .on_inaccessible = [this] { fetch(); },
                 .on_error = [this](const BackgroundError& error) { start_over(error); }}) {}

std::optional<Published<>> Subscriber::latest() {
  if (peer_context_.node->inherited()) peer_context_.node->check_open();
  Lock lock(mutex_);
  const TopicValue value = newest_;
  if (awaited_publisher_ == 0) awaited_publisher_ = value.version.publisher_id;
  lock.unlock();
  return value.snapshot ? std::optional(decode_value(value)) : std::nullopt;
}

Published<> Subscriber::wait(std::int64_t newer_than, TimePoint until, Interrupt interrupt) {
  if (peer_context_.node->inherited()) peer_context_.node->check_open();
  Lock lock(mutex_);
  std::uint64_t awaited = awaited_publisher_;
  const auto has_news = [&]() OXCART_REQUIRES(mutex_) {
    const TopicVersion& version = newest_.version;
    if (awaited == 0) awaited = version.publisher_id;
    return newest_.snapshot && (version.number > newer_than || version.publisher_id != awaited);
  };
  const auto is_over = [&]() OXCART_REQUIRES(mutex_) {
    return has_news() || closed_ || (error_ && error_->is_lasting);
  };
  if (!changed_.wait_until(lock, until, is_over, interrupt)) {
    throw timeout_error(fmt::format("no version of '{}' above {} came from '{}' in time", topic_,
                                    newer_than, publisher_),
                        error_);
  }
  if (!has_news()) {
    if (closed_) throw rpc::Error(*closed_);
    std::rethrow_exception(error_->exception);
  }
  const TopicValue value = newest_;
  awaited_publisher_ = value.version.publisher_id;
  lock.unlock();
  return decode_value(value);
}

std::uint64_t Subscriber::count() {
  if (peer_context_.node->inherited()) peer_context_.node->check_open();
  const Lock lock(mutex_);
  return count_;
}

Published<> Subscriber::decode_value(const TopicValue& value) const {
  return {value.version.number, decode(value.snapshot->message(), peer_context_.rules)};
}

void Subscriber::close() {
  if (peer_context_.node->inherited()) return;
  peer_context_.service_router->remove(service_name_, *this);
  stop({rpc::ErrorKind::kOther, fmt::format("the subscription to '{}' is closed", topic_)});
}

void Subscriber::discard() {
  if (peer_context_.node->inherited()) return;
  Lock lock(mutex_);
  keeps_last_ = false;
  lock.unlock();
  close();
}

void Subscriber::on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) {
  if (verb != wire::Pieces::kVerb || peer_context_.options.token.value().empty()) {
    wire::throw_unknown_verb(verb);
  }
  relay_.serve(wire::read<wire::Pieces>(wire::payload_of(request->message())), request);
}

void Subscriber::stop(const rpc::Error& reason) {
  Lock lock(mutex_);
  if (!closed_) closed_ = reason;
  lock.unlock();
  changed_.notify_all();
  executor_.stop([this] { shut_down(); });
  executor_.join();
}

// On the executor.

template <typename Request>
void Subscriber::ask(const Request& request, void (Subscriber::*then)(const rpc::Future&)) {
  executor_.assert_current();
  if (const Lock lock(mutex_); closed_) return;
  try {
    asked_at_ = Clock::now();
    call_ = source_.empty()
                ? peer_context_.submit(publisher_, wire::kTopicService, request, kSearchFor)
                : peer_context_.submit(source_, wire::kTopicService, request, Duration::max());
    executor_.alarm_by(asked_at_ + kSearchFor);
    when_done(*call_, executor_, [this, then](const rpc::Future& call) {
      executor_.assert_current();
      call_.reset();
      try {
        (this->*then)(call);
      } catch (const std::exception&) {
        start_over(BackgroundError::current());
      }
    });
  } catch (const std::exception&) {
    start_over(BackgroundError::current());
  }
}

void Subscriber::poll() {
  executor_.assert_current();
  ask(wire::Poll{topic_, known_}, &Subscriber::on_notice);
}

void Subscriber::on_notice(const rpc::Future& call) {
  executor_.assert_current();
  const auto notice = wire::read_reply<wire::Notice>(call.reply());
  source_ = notice.publisher;
  const std::optional<rpc::LinkStats> link = peer_context_.node->link(source_);
  if (link && link->transport != "tcp" && peer_context_.options.shared_memory) {
    auto snapshot = Snapshot::open(notice.locator);
    if (snapshot && snapshot->bytes().size() <= peer_context_.options.limits.max_message_bytes) {
      download_.stop();
      meter_->add(topic_, &TopicStats::mapped);
      return accept({notice.version, std::move(snapshot)});
    }
  }
  if (!download_.takes(notice)) return fetch();
  download_.start(notice, known_);
  executor_.alarm_by(Clock::now() + kSearchFor);
}

void Subscriber::fetch() {
  executor_.assert_current();
  const wire::Fetch::Speed speed{std::chrono::nanoseconds(last_fetch_took_).count()};
  ask(wire::Fetch{topic_, known_, speed}, &Subscriber::on_fetched);
}

void Subscriber::on_fetched(const rpc::Future& call) {
  executor_.assert_current();
  if (call.error() != nullptr && call.error()->kind() == rpc::ErrorKind::kOverloaded) {
    return poll_after_pause();  // The publisher has no room for the transfer yet.
  }
  const rpc::Message& value = call.reply();
  last_fetch_took_ = Clock::now() - asked_at_;
  if (value.blocks.size() != 1) throw_malformed("a topic's value is not one block");
  meter_->add(topic_, &TopicStats::bytes_fetched, value.blocks[0].size);
  accept({wire::read_reply<wire::Notice>(value).version,
          Snapshot::from_bytes({value.blocks[0].data.get(), value.blocks[0].size})});
}

void Subscriber::accept(TopicValue value) {
  executor_.assert_current();
  known_ = value.version;
  meter_->add(topic_, &TopicStats::received);
  relay_.offer(value, value.snapshot->bytes().size());
  Lock lock(mutex_);
  std::swap(newest_, value);
  ++count_;
  error_.reset();
  lock.unlock();
  changed_.notify_all();
  poll();
}

void Subscriber::start_over(const BackgroundError& error) {
  executor_.assert_current();
  source_.clear();
  download_.stop();
  poll_after_pause();
  const Lock lock(mutex_);
  error_ = error;
  changed_.notify_all();
}

void Subscriber::poll_after_pause() {
  executor_.post_at(Clock::now() + kPauseAfterError, [this] { poll(); });
}

// A call to a source that was lost just before it would wait without end for that peer's return.
void Subscriber::check_source() {
  executor_.assert_current();
  if (!download_.tick() && (!call_ || source_.empty())) return;
  if (call_ && !peer_context_.node->link(source_)) call_->cancel();
  executor_.alarm_by(Clock::now() + kSearchFor);
}

void Subscriber::shut_down() {
  executor_.assert_current();
  if (const auto call = std::exchange(call_, std::nullopt)) call->cancel();
  download_.stop();
  relay_.stop();
  const Lock lock(mutex_);
  std::shared_ptr<const Snapshot>& snapshot = newest_.snapshot;
  try {
    if (snapshot) snapshot = keeps_last_ ? snapshot->without_file() : nullptr;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The value stays in its file.
  }
}

Subscription::~Subscription() {
  if (subscriber_) subscriber_->discard();
}

std::optional<Published<>> Subscription::latest_tree() const { return subscriber_->latest(); }

Published<> Subscription::wait_for_tree(std::int64_t newer_than, Deadline until) const {
  return subscriber_->wait(newer_than, until.time, until.interrupt);
}

std::uint64_t Subscription::count() const { return subscriber_->count(); }

void Subscription::close() {
  if (subscriber_) subscriber_->close();
}

}  // namespace oxcart
