#include "inspect/inspector.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "codec/encoder.h"
#include "inspect/text.h"
#include "oxcart/inspection.h"
#include "oxcart/trace.h"

namespace oxcart {

using enum rpc::ErrorKind;

Inspector::Inspector(rpc::Node& node, const rpc::Limits& limits, std::shared_ptr<Recorder> recorder,
                     std::function<PeerStats()> stats)
    : node_(node),
      max_message_bytes_(limits.max_message_bytes),
      recorder_(std::move(recorder)),
      stats_(std::move(stats)) {}

void Inspector::on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) {
  std::visit(
      [&](const auto& message) { serve(message, request); },
      wire::read_request<wire::InspectorRequest>(verb, wire::payload_of(request->message())));
}

void Inspector::serve(wire::GetStats /*message*/, OwnedRequest& request) const {
  request->reply(Encoder(max_message_bytes_).encode(stats_tree(node_.name(), stats_())));
}

void Inspector::serve(wire::Ping /*message*/, OwnedRequest& request) const {
  request->reply(Encoder(max_message_bytes_).encode(Tree{{}, {Value{}}}));
}

void Inspector::serve(const wire::StartTrace& message, OwnedRequest& request) {
  const Lock lock(mutex_);
  end_trace_if_unwanted();
  if (tracer_) {
    throw rpc::Error(kOther, fmt::format("the peer '{}' is being traced already, by '{}'",
                                         as_text(node_.name()), as_text(tracer_->caller())));
  }
  recorder_->start(std::min<std::uint64_t>(message.max_bytes, TraceOptions::kMostBytes));
  node_.observe_calls(recorder_);
  trace_ = message.trace;
  tracer_ = std::move(request);
}

void Inspector::serve(const wire::ReadClock& message, OwnedRequest& request) {
  const Lock lock(mutex_);
  request->reply(wire::write(wire::ReadClock::Reply{Clock::now(), is_in(message.trace)}).payload());
}

void Inspector::serve(const wire::StopTrace& message, OwnedRequest& request) {
  const Lock lock(mutex_);
  require_trace(message.trace);
  node_.observe_calls(nullptr);
  request->reply(wire::write(wire::StopTrace::Reply{recorder_->stop(), Clock::now()}).payload());
}

void Inspector::serve(const wire::TakeRecords& message, OwnedRequest& request) {
  constexpr std::uint64_t kMostTaken = 1 << 20;  // This thread must soon read the links again.
  const Lock lock(mutex_);
  require_trace(message.trace);
  const std::string records =
      recorder_->take(std::min({message.max_bytes, max_message_bytes_ / 2, kMostTaken}));
  if (records.empty()) end_trace({kCancelled, "the trace is complete"});
  request->reply({{}, records, {}});
}

bool Inspector::is_in(std::uint64_t trace) {
  end_trace_if_unwanted();
  return tracer_ && trace == trace_;
}

void Inspector::require_trace(std::uint64_t trace) {
  if (is_in(trace)) return;
  throw rpc::Error(kOther, "the trace has ended, with the link or the process that it began on");
}

void Inspector::end_trace(const rpc::Error& reason) {
  if (!tracer_) return;
  node_.observe_calls(nullptr);
  recorder_->clear();
  std::exchange(tracer_, nullptr)->fail(reason);
}

void Inspector::end_trace_if_unwanted() {
  if (tracer_ && !tracer_->wanted(Clock::now())) {
    end_trace({kCancelled, "the trace was given up"});
  }
}

void Inspector::on_abandoned() {
  const Lock lock(mutex_);
  end_trace_if_unwanted();
}

void Inspector::stop(const rpc::Error& reason) {
  const Lock lock(mutex_);
  end_trace({kPeerLost, reason.what()});
}

}  // namespace oxcart
