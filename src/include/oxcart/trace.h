#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "oxcart/rpc/clock.h"

namespace oxcart {

class Peer;

struct TraceOptions {
  static constexpr std::size_t kFewestBytes = std::size_t{64} << 10;
  static constexpr std::size_t kMostBytes = std::size_t{256} << 20;

  /// The names of other peers to trace too, in whatever process they are.
  std::vector<std::string> others{};
  /// What each peer may keep. Past it, the oldest records go. A call takes about 100 bytes.
  std::size_t max_bytes = std::size_t{4} << 20;
  rpc::Interrupt interrupt = nullptr;
};

/// Follows calls from their callers through queue, batch, handler and reply. A peer can be in one
/// trace at a time. Destroying a trace ends it. One thread uses it at a time.
class Trace {
 public:
  /// Returns once all the peers are recording. Throws `rpc::Error` if one cannot be reached, or is
  /// being traced already.
  explicit Trace(const Peer& peer, TraceOptions options = {});
  Trace(Trace&&) noexcept;
  Trace& operator=(Trace&&) noexcept;
  ~Trace();

  /// Ends it, and returns JSON that Perfetto opens. Another peer that has gone meanwhile is left
  /// out, with a warning in the log. It can be called once, while the peer is open.
  std::string finish();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace oxcart
