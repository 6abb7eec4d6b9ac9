#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "oxcart/base/mutex.h"
#include "oxcart/base/serial_executor.h"
#include "oxcart/subscription.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"
#include "topics/download.h"
#include "topics/messages.h"
#include "topics/meter.h"
#include "topics/pieces.h"

namespace oxcart {

/// What is behind a `Subscription`. Its executor polls the publisher, opens or fetches each newest
/// value, and polls again. As a service, it relays those values. Any thread may use it.
class Subscriber final : public BuiltinService {
 public:
  static std::shared_ptr<Subscriber> start(PeerContext peer_context, std::string publisher,
                                           std::string topic, std::shared_ptr<TopicMeter> meter);
  Subscriber(PeerContext peer_context, std::string publisher, std::string topic,
             std::shared_ptr<TopicMeter> meter);

  std::optional<Published<>> latest();
  Published<> wait(std::int64_t newer_than, TimePoint until, Interrupt interrupt);
  std::uint64_t count();
  void close();
  /// Like `close`, when nobody can ask for the last value.
  void discard();

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) override;
  void on_abandoned() override { relay_.advance(); }
  void on_resumed() override { relay_.advance(); }
  void stop(const rpc::Error& reason) override;

 private:
  Published<> decode_value(const TopicValue& value) const;

  // These run on the executor.
  void poll();
  void on_notice(const rpc::Future& call);
  void fetch();
  void on_fetched(const rpc::Future& call);
  void accept(TopicValue value);
  /// Makes the next call. If that or `then` throws, it pauses and starts over.
  template <typename Request>
  void ask(const Request& request, void (Subscriber::*then)(const rpc::Future&));
  void start_over(const BackgroundError& error);
  void poll_after_pause();
  void check_source();
  void shut_down();

  const PeerContext peer_context_;
  const std::string publisher_;  // It may be a glob.
  const std::string topic_;
  const std::uint64_t id_ = random_id();
  const std::string service_name_ = subscriber_service(id_);
  const std::shared_ptr<TopicMeter> meter_;
  PieceRelay relay_;

  Mutex mutex_;
  ConditionVariable changed_;
  TopicValue newest_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t count_ OXCART_GUARDED_BY(mutex_) = 0;
  bool keeps_last_ OXCART_GUARDED_BY(mutex_) = true;
  // The publisher to whose versions a waiter's `newer_than` is taken to refer.
  std::uint64_t awaited_publisher_ OXCART_GUARDED_BY(mutex_) = 0;
  std::optional<BackgroundError> error_ OXCART_GUARDED_BY(mutex_);
  std::optional<rpc::Error> closed_ OXCART_GUARDED_BY(mutex_);

  // The peer that last answered, if it has not failed since.
  std::string source_ OXCART_GUARDED_BY(executor_);
  TopicVersion known_ OXCART_GUARDED_BY(executor_);
  std::optional<rpc::Future> call_ OXCART_GUARDED_BY(executor_);
  TimePoint asked_at_ OXCART_GUARDED_BY(executor_);
  Duration last_fetch_took_ OXCART_GUARDED_BY(executor_) = Duration::max();
  Download download_ OXCART_GUARDED_BY(executor_);
  SerialExecutor executor_{"oxcart-topic"};
};

}  // namespace oxcart
