#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/rpc/request.h"
#include "topics/messages.h"
#include "topics/meter.h"
#include "topics/snapshot.h"

namespace oxcart {

struct TopicValue {
  TopicVersion version;
  std::shared_ptr<const Snapshot> snapshot;
};

/// The serving end of a `Pieces` call. One thread uses it at a time.
class PieceSender {
 public:
  /// Takes the request, or throws if it is not a streaming call.
  PieceSender(wire::Pieces wanted, std::unique_ptr<rpc::Request>& request);

  /// Whether the caller can use the value, and whether it has a part of it.
  bool wants(const TopicValue& value) const;
  bool resumes(const TopicValue& value) const;

  const TopicValue& value() const { return value_; }
  /// It may follow pieces of another value, which the caller then drops.
  void begin(TopicValue value);
  /// Sends what the caller has room for, of the first `available` bytes. Returns how much that was.
  std::uint64_t send(std::uint64_t available);
  /// Whether the call has ended. It ends one that is no longer wanted.
  bool is_over();
  void fail(const rpc::Error& error) { request_->fail(error); }

 private:
  wire::Pieces wanted_;
  std::unique_ptr<rpc::Request> request_;
  TopicValue value_;
  std::uint64_t offset_ = 0;
};

/// Passes a subscriber's values on to other hosts, each piece as it comes. Any thread may use it.
class PieceRelay {
 public:
  PieceRelay(std::string topic, std::shared_ptr<TopicMeter> meter)
      : topic_(std::move(topic)), meter_(std::move(meter)) {}

  void serve(const wire::Pieces& wanted, std::unique_ptr<rpc::Request>& request);
  /// The first `available` bytes of the value have come.
  void offer(const TopicValue& value, std::uint64_t available);
  /// Sends what callers have room for, and forgets those that have gone.
  void advance();
  /// Ends the calls, and lets go of the values.
  void stop();

 private:
  void advance_locked() OXCART_REQUIRES(mutex_);

  const std::string topic_;
  const std::shared_ptr<TopicMeter> meter_;
  Mutex mutex_;
  TopicValue whole_ OXCART_GUARDED_BY(mutex_);
  TopicValue partial_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t available_ OXCART_GUARDED_BY(mutex_) = 0;  // Of `partial_`.
  std::vector<PieceSender> senders_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
