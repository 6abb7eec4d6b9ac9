#include "inspect/inspector.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>

#include "codec/encoder.h"
#include "inspect/text.h"
#include "oxcart/inspection.h"
#include "oxcart/trace.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"

namespace oxcart {

using enum rpc::ErrorKind;

Inspector::Inspector(rpc::Node& node, const rpc::Limits& limits, std::shared_ptr<Recorder> recorder,
                     std::function<PeerStats()> stats)
    : node_(node),
      max_message_bytes_(limits.max_message_bytes),
      recorder_(std::move(recorder)),
      stats_(std::move(stats)) {}

void Inspector::on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) {
  try {
    answer(verb, request);
  } catch (const std::exception&) {
    request->fail(BackgroundError::current().error);
  }
}

void Inspector::answer(std::string_view verb, std::unique_ptr<rpc::Request>& request) {
  if (verb == "stats" || verb == "ping") {
    const Tree result = verb == "stats" ? stats_tree(node_.name(), stats_()) : Tree{{}, {Value{}}};
    return request->reply(Encoder(max_message_bytes_).encode(result));
  }
  const std::scoped_lock lock(mutex_);
  end_trace_if_unwanted();
  if (verb == "trace") return start_trace(request);
  if (verb != "clock" && verb != "stop" && verb != "take") {
    throw rpc::Error(kNoSuchFunction, fmt::format("the inspector cannot '{}'", as_text(verb)));
  }
  request->reply(note(serve_trace(verb, request->message().body)));
}

void Inspector::start_trace(std::unique_ptr<rpc::Request>& request) {
  ByteReader in(request->message().body);
  const auto trace = in.take<std::uint64_t>();
  const std::uint64_t max_bytes = in.take_count();
  if (tracer_) {
    throw rpc::Error(kOther, fmt::format("the peer '{}' is being traced already, by '{}'",
                                         as_text(node_.name()), as_text(tracer_->caller())));
  }
  recorder_->start(std::min<std::uint64_t>(max_bytes, TraceOptions::kMostBytes));
  node_.observe_calls(recorder_);
  trace_ = trace;
  tracer_ = std::move(request);
}

std::string Inspector::serve_trace(std::string_view verb, std::string_view body) {
  constexpr std::uint64_t kMostTaken = 1 << 20;  // So that the links are soon read again.
  ByteReader in(body);
  const bool is_known = in.take<std::uint64_t>() == trace_ && tracer_;
  std::string reply;
  if (verb == "clock") {
    put_time(reply, rpc::Clock::now());
    put(reply, is_known);
  } else if (!is_known) {
    throw rpc::Error(kOther, "the trace has ended, with the link or the process that it began on");
  } else if (verb == "stop") {
    node_.observe_calls(nullptr);
    put(reply, recorder_->stop());
    put_time(reply, rpc::Clock::now());
  } else {
    reply = recorder_->take(std::min({in.take_count(), max_message_bytes_ / 2, kMostTaken}));
    if (reply.empty()) end_trace({kCancelled, "the trace is complete"});
  }
  return reply;
}

void Inspector::end_trace(const rpc::Error& reason) {
  if (!tracer_) return;
  node_.observe_calls(nullptr);
  recorder_->clear();
  std::exchange(tracer_, nullptr)->fail(reason);
}

void Inspector::end_trace_if_unwanted() {
  if (tracer_ && !tracer_->wanted(rpc::Clock::now())) {
    end_trace({kCancelled, "the trace was given up"});
  }
}

void Inspector::on_abandoned() {
  const std::scoped_lock lock(mutex_);
  end_trace_if_unwanted();
}

void Inspector::stop(const rpc::Error& reason) {
  const std::scoped_lock lock(mutex_);
  end_trace({kPeerLost, reason.what()});
}

}  // namespace oxcart
