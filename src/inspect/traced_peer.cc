#include "inspect/traced_peer.h"

#include <utility>

#include "inspect/messages.h"

namespace oxcart {

TracedPeer::TracedPeer(const PeerContext& peer_context, std::string name, Interrupt interrupt)
    : peer_context_(peer_context), interrupt_(interrupt) {
  recording_.peer = std::move(name);
}

TracedPeer::~TracedPeer() {
  if (trace_call_ && !peer_context_.node->inherited()) trace_call_->cancel();
}

template <typename Request>
rpc::Message TracedPeer::ask(const Request& request) const {
  return peer_context_.node->call(
      name(), ServiceRouter::function(Request::kVerb, wire::kInspectorService),
      wire::write(request).payload(), peer_context_.options.timeout, interrupt_);
}

// The quickest round trip gives the best estimate of the other clock. If that clock's reading lies
// within the round trip, as it does on one host, the clocks are taken to agree. An estimated offset
// could then only put effects before their causes.
void TracedPeer::read_clock() {
  constexpr int kRoundTrips = 16;
  Duration quickest = Duration::max();
  for (int i = 0; i < kRoundTrips; ++i) {
    const TimePoint before = Clock::now();
    const rpc::Message reply = ask(wire::ReadClock{id_});
    const TimePoint after = Clock::now();
    if (after - before >= quickest) continue;
    quickest = after - before;
    const TimePoint theirs = wire::read_reply<wire::ReadClock::Reply>(reply).now;
    const bool agrees = before <= theirs && theirs <= after;
    recording_.clock_ahead = agrees ? Duration() : theirs - (before + quickest / 2);
  }
}

void TracedPeer::start(std::size_t max_bytes) {
  trace_call_ = peer_context_.submit(name(), wire::kInspectorService,
                                     wire::StartTrace{id_, max_bytes}, Duration::max(), interrupt_);
  // Calls to different functions may pass each other, so one question may not be enough.
  do {
    check_still_tracing();
  } while (!wire::read_reply<wire::ReadClock::Reply>(ask(wire::ReadClock{id_})).has_begun);
}

void TracedPeer::stop() {
  check_still_tracing();
  const auto reply = wire::read_reply<wire::StopTrace::Reply>(ask(wire::StopTrace{id_}));
  recording_.has_dropped = reply.has_dropped;
  recording_.end = reply.now;
}

Recording TracedPeer::take() {
  const wire::TakeRecords request{id_, peer_context_.options.limits.max_message_bytes / 2};
  for (rpc::Message more = ask(request); !more.body.empty(); more = ask(request)) {
    recording_.records += more.body;
  }
  return recording_;
}

// With this check first, no later call waits for a peer that has died.
void TracedPeer::check_still_tracing() const {
  if (!trace_call_.value().done()) return;
  trace_call_->reply();
  throw rpc::Error(rpc::ErrorKind::kOther, "the peer has ended the trace");
}

}  // namespace oxcart
