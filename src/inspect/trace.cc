#include "oxcart/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <stdexcept>
#include <utility>

#include "inspect/timeline.h"
#include "inspect/traced_peer.h"
#include "runtime/peer_context.h"

namespace oxcart {

class Trace::Impl {
 public:
  Impl(PeerContext peer_context, TraceOptions options) : peer_context_(std::move(peer_context)) {
    if (options.max_bytes < TraceOptions::kFewestBytes ||
        options.max_bytes > TraceOptions::kMostBytes) {
      throw std::invalid_argument(fmt::format("max_bytes must be {} to {}, not {}",
                                              TraceOptions::kFewestBytes, TraceOptions::kMostBytes,
                                              options.max_bytes));
    }
    options.others.insert(options.others.begin(), peer_context_.node->name());
    for (const std::string& name : options.others) rpc::check_peer_name(name);
    for (const std::string& name : options.others) {
      if (std::ranges::find(peers_, name, &TracedPeer::name) != peers_.end()) continue;
      peers_.emplace_back(peer_context_, name, options.interrupt);
    }
    // Finding a peer may take long, and the others' records should not fill up meanwhile.
    for (TracedPeer& peer : peers_) peer.read_clock();
    for (TracedPeer& peer : peers_) peer.start(options.max_bytes);
  }

  std::string finish() {
    peer_context_.node->check_open();
    std::vector<Recording> recordings;
    for_each_present([](TracedPeer& peer) { peer.stop(); });
    for_each_present([&](TracedPeer& peer) { recordings.push_back(peer.take()); });
    return to_trace_json(recordings);
  }

 private:
  template <typename Visit>
  void for_each_present(const Visit& visit) {
    for (auto peer = peers_.begin(); peer != peers_.end();) {
      try {
        visit(*peer);
        ++peer;
      } catch (const rpc::Error& error) {
        if (peer == peers_.begin()) throw;
        peer_context_.log(rpc::LogLevel::kError, "the trace lacks '{}': {}", peer->name(),
                          error.what());
        peer = peers_.erase(peer);
      }
    }
  }

  const PeerContext peer_context_;
  std::list<TracedPeer> peers_;  // The tracing peer is the first.
};

Trace::Trace(const Peer& peer, TraceOptions options)
    : impl_(std::make_unique<Impl>(PeerContext::of(peer), std::move(options))) {}

Trace::Trace(Trace&&) noexcept = default;
Trace& Trace::operator=(Trace&&) noexcept = default;
Trace::~Trace() = default;

std::string Trace::finish() {
  if (!impl_) throw std::invalid_argument("the trace has been finished already");
  return std::exchange(impl_, nullptr)->finish();
}

}  // namespace oxcart
