#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "inspect/recorder.h"
#include "oxcart/rpc/node.h"
#include "oxcart/stats.h"
#include "runtime/service_router.h"

namespace oxcart {

/// Tells other peers of this one's statistics, and traces it for them. It answers on the thread
/// that reads the links, so it needs no thread of its own, and no handler can hold it up.
class Inspector final : public BuiltinService {
 public:
  static constexpr std::string_view kName = "inspector";

  /// It uses `node` and `stats` until it is stopped.
  Inspector(rpc::Node& node, const rpc::Limits& limits, std::shared_ptr<Recorder> recorder,
            std::function<PeerStats()> stats);

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) override;
  void on_abandoned() override;
  void stop(const rpc::Error& reason) override;

 private:
  void answer(std::string_view verb, std::unique_ptr<rpc::Request>& request);
  // These need the lock.
  void start_trace(std::unique_ptr<rpc::Request>& request);
  std::string serve_trace(std::string_view verb, std::string_view body);
  void end_trace(const rpc::Error& reason);
  void end_trace_if_unwanted();

  rpc::Node& node_;
  const std::uint64_t max_message_bytes_;
  const std::shared_ptr<Recorder> recorder_;
  const std::function<PeerStats()> stats_;

  std::mutex mutex_;
  // A trace lasts as long as the call that began it, so a tracer that dies leaves nothing on.
  std::unique_ptr<rpc::Request> tracer_;
  std::uint64_t trace_ = 0;
};

}  // namespace oxcart
