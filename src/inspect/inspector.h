#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "inspect/messages.h"
#include "inspect/recorder.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/node.h"
#include "oxcart/stats.h"
#include "runtime/service_router.h"

namespace oxcart {

/// Tells other peers of this one's statistics, and traces it for them. It answers on the thread
/// that reads the links, so it needs no thread of its own, and no handler can hold it up.
class Inspector final : public BuiltinService {
 public:
  static constexpr std::string_view kName = wire::kInspectorService;

  /// It uses `node` and `stats` until it is stopped.
  Inspector(rpc::Node& node, const rpc::Limits& limits, std::shared_ptr<Recorder> recorder,
            std::function<PeerStats()> stats);

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) override;
  void on_abandoned() override;
  void stop(const rpc::Error& reason) override;

 private:
  using OwnedRequest = std::unique_ptr<rpc::Request>;

  void serve(wire::GetStats /*message*/, OwnedRequest& request) const;
  void serve(wire::Ping /*message*/, OwnedRequest& request) const;
  void serve(const wire::StartTrace& message, OwnedRequest& request);
  void serve(const wire::ReadClock& message, OwnedRequest& request);
  void serve(const wire::StopTrace& message, OwnedRequest& request);
  void serve(const wire::TakeRecords& message, OwnedRequest& request);
  bool is_in(std::uint64_t trace) OXCART_REQUIRES(mutex_);
  void require_trace(std::uint64_t trace) OXCART_REQUIRES(mutex_);
  void end_trace(const rpc::Error& reason) OXCART_REQUIRES(mutex_);
  void end_trace_if_unwanted() OXCART_REQUIRES(mutex_);

  rpc::Node& node_;
  const std::uint64_t max_message_bytes_;
  const std::shared_ptr<Recorder> recorder_;
  const std::function<PeerStats()> stats_;

  Mutex mutex_;
  // A trace lasts as long as the call that began it, so it ends if its tracer dies.
  OwnedRequest tracer_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t trace_ OXCART_GUARDED_BY(mutex_) = 0;
};

}  // namespace oxcart
