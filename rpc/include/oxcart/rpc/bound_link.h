#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "oxcart/rpc/future.h"

namespace oxcart::rpc {

class Link;

/// What has become of some calls of a session. A call changes it before its end can be seen.
struct SessionCalls {
  std::atomic<std::int64_t> in_flight{0};  ///< Whoever submits a call adds to it.
  /// One has ended in a way that leaves the session's state unknown.
  std::atomic<bool> is_in_doubt{false};
};

/// One life of the link to a peer, for the calls of a session. They have `CallMode::kInSession`,
/// and fail with `kSessionLost` once that life has ended. Any thread may use it.
class BoundLink {
 public:
  /// The present life of the link that `call` went over. If it ended while it waited for one, only
  /// `close` may be used.
  explicit BoundLink(const Future& call);

  const std::string& peer() const;

  /// Like `Node::submit`. Only a call that `runs_handler` shows a glob that the function works.
  Future submit(std::string_view function, const Payload& payload, Duration timeout,
                Interrupt interrupt, std::int32_t priority, std::shared_ptr<SessionCalls> calls,
                bool runs_handler = true) const;
  /// Sends the session's last call after those before it, and ignores its answer. It never waits,
  /// and does nothing if the life has ended.
  void close(std::string_view function, const Payload& payload, std::int32_t priority) const;

 private:
  std::shared_ptr<Link> link_;
  std::uint64_t life_;
  bool has_opened_;  // If so, the link counts the session until it is closed.
};

}  // namespace oxcart::rpc
