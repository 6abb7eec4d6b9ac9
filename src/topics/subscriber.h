#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "oxcart/subscription.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"
#include "topics/publisher.h"
#include "topics/snapshot.h"

namespace oxcart {

/// What is behind a `Subscription`: a thread that asks the publisher for each newest value.
class Subscriber final : public BuiltinService, public std::enable_shared_from_this<Subscriber> {
 public:
  static std::shared_ptr<Subscriber> start(PeerContext peer_context, std::string publisher,
                                           std::string topic);
  Subscriber(PeerContext peer_context, std::string publisher, std::string topic);

  std::optional<Published<>> latest();
  Published<> wait(std::int64_t newer_than, rpc::TimePoint until, rpc::Interrupt interrupt);
  void close();
  /// Like `close`, when nobody can ask for the last value.
  void discard();
  void stop(const rpc::Error& reason) override;

 private:
  // On its thread.
  void follow();
  void take_next();
  /// Null if the publisher has no room for the transfer yet.
  std::shared_ptr<const Snapshot> fetch(TopicVersion& stamp);
  rpc::Message ask(std::string_view verb);

  Published<> hand_out(std::unique_lock<std::mutex>& lock);

  const PeerContext peer_context_;
  const std::string publisher_;  // It may be a glob.
  const std::string topic_;
  const std::string resident_name_;

  std::string source_;  // The peer that last answered, if it has not failed since.
  TopicVersion known_;
  rpc::Duration last_fetch_ = rpc::Duration::max();  // How long it took.

  std::mutex mutex_;
  std::condition_variable changed_;
  TopicVersion stamp_;
  std::shared_ptr<const Snapshot> image_;
  bool keeps_last_ = true;
  std::uint64_t life_awaited_ = 0;  // Whose versions a waiter's `newer_than` is taken to be.
  std::optional<BackgroundError> trouble_;
  std::optional<rpc::Error> closed_;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace oxcart
