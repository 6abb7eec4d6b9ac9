#include "inspect/traced_peer.h"

#include <utility>

#include "inspect/inspector.h"
#include "inspect/records.h"

namespace oxcart {

TracedPeer::TracedPeer(const PeerContext& peer_context, std::string name, rpc::Interrupt interrupt)
    : peer_context_(peer_context), interrupt_(interrupt) {
  put(id_, random_id());
  recording_.peer = std::move(name);
}

TracedPeer::~TracedPeer() {
  if (held_ && !peer_context_.node->inherited()) held_->cancel();
}

// The quickest round trip pins the other clock down best. A reading that lies within it shows no
// difference, as within one host, where guessing one would put effects before their causes.
void TracedPeer::read_clock() {
  constexpr int kRoundTrips = 16;
  rpc::Duration quickest = rpc::Duration::max();
  for (int i = 0; i < kRoundTrips; ++i) {
    const rpc::TimePoint before = rpc::Clock::now();
    const std::string reply = ask("clock");
    const rpc::TimePoint after = rpc::Clock::now();
    if (after - before >= quickest) continue;
    quickest = after - before;
    ByteReader in(reply);
    const rpc::TimePoint theirs = take_time(in);
    const bool agrees = before <= theirs && theirs <= after;
    recording_.clock_ahead = agrees ? rpc::Duration() : theirs - (before + quickest / 2);
  }
}

void TracedPeer::start(std::size_t max_bytes) {
  std::string request = id_;
  put_count(request, max_bytes);
  held_ = peer_context_.node->submit(name(), ServiceRouter::function("trace", Inspector::kName),
                                     note(request), rpc::Duration::max(), interrupt_);
  // Calls to different functions may pass each other, so one question may not be enough.
  for (bool is_recording = false; !is_recording;) {
    check_held();
    const std::string reply = ask("clock");
    ByteReader in(reply);
    take_time(in);
    is_recording = in.take<std::uint8_t>() != 0;
  }
}

void TracedPeer::stop() {
  check_held();
  const std::string reply = ask("stop");
  ByteReader in(reply);
  recording_.has_dropped = in.take<std::uint8_t>() != 0;
  recording_.end = take_time(in);
}

Recording TracedPeer::take() {
  std::string most;
  put_count(most, peer_context_.options.limits.max_message_bytes / 2);
  for (std::string more; !(more = ask("take", most)).empty();) recording_.records += more;
  return recording_;
}

std::string TracedPeer::ask(std::string_view verb, std::string_view rest) const {
  const rpc::Message reply = peer_context_.node->call(
      name(), ServiceRouter::function(verb, Inspector::kName), note(id_ + std::string(rest)),
      peer_context_.options.timeout, interrupt_);
  return std::string(reply.body);
}

// A peer that has died is thus not waited for.
void TracedPeer::check_held() const {
  if (!held_.value().done()) return;
  held_->reply();
  throw rpc::Error(rpc::ErrorKind::kOther, "the peer has ended the trace");
}

}  // namespace oxcart
