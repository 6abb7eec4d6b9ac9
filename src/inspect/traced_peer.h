#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "inspect/timeline.h"
#include "runtime/peer_context.h"

namespace oxcart {

/// A tracer's dealings with one peer's `Inspector`. Its methods block, throw `rpc::Error`, and are
/// to be called in the order below.
class TracedPeer {
 public:
  TracedPeer(const PeerContext& peer_context, std::string name, rpc::Interrupt interrupt);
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
  /// The request is the trace's id, and then `rest`.
  std::string ask(std::string_view verb, std::string_view rest = {}) const;
  void check_held() const;

  const PeerContext& peer_context_;
  const rpc::Interrupt interrupt_;
  std::string id_;
  std::optional<rpc::Future> held_;  // The call that keeps the peer recording.
  Recording recording_;
};

}  // namespace oxcart
