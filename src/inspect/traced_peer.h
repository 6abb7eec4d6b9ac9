#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "inspect/timeline.h"
#include "runtime/peer_context.h"

namespace oxcart {

/// Traces one peer, through its `Inspector`. Its methods block, throw `rpc::Error`, and are
/// to be called in the order below.
class TracedPeer {
 public:
  TracedPeer(const PeerContext& peer_context, std::string name, Interrupt interrupt);
  TracedPeer(const TracedPeer&) = delete;
  TracedPeer& operator=(const TracedPeer&) = delete;
  ~TracedPeer();

  const std::string& name() const { return recording_.peer; }

  /// Learns how far the peer's clock is from this one's.
  void read_clock();
  void start(std::size_t max_bytes);
  void stop();
  Recording take();

 private:
  template <typename Request>
  rpc::Message ask(const Request& request) const;
  void check_still_tracing() const;

  const PeerContext& peer_context_;
  const Interrupt interrupt_;
  const std::uint64_t id_ = random_id();
  std::optional<rpc::Future> trace_call_;  // The peer records for as long as it lasts.
  Recording recording_;
};

}  // namespace oxcart
