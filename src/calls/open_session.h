#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/detail/tree_future.h"
#include "oxcart/rpc/node.h"

namespace oxcart {

/// The caller's end of a session, behind `Session`. It does not need its peer to be alive.
class OpenSession {
 public:
  struct Terms {
    std::string function;
    std::int64_t rows;
    Duration timeout;
    std::int32_t priority;
    std::uint32_t retries;  ///< Of the opening alone.
    std::uint64_t max_message_bytes;
    DecodeRules rules;
    std::function<void()> check_can_wait;  ///< As for `TreeFuture`.
    std::shared_ptr<ErrorLog> error_log;
  };

  /// Waits for the server.
  static std::shared_ptr<OpenSession> open(rpc::Node& node, std::string_view to, const Terms& terms,
                                           Interrupt interrupt);

  OpenSession(rpc::BoundLink link, std::uint64_t id, Terms terms);
  OpenSession(const OpenSession&) = delete;
  OpenSession& operator=(const OpenSession&) = delete;
  ~OpenSession();

  const std::string& peer() const { return link_.peer(); }
  const Terms& terms() const { return terms_; }

  rpc::Future submit(const Tree& arguments, Interrupt interrupt);
  void reset(const std::vector<bool>& mask, Interrupt interrupt);
  void close();

 private:
  void check_open() const;
  /// The request has been counted in `calls`.
  rpc::Future send(const rpc::Payload& payload, const std::shared_ptr<rpc::SessionCalls>& calls,
                   bool runs_handler, Interrupt interrupt) const;
  /// Throws `kSessionLost` while the state is in doubt.
  std::shared_ptr<rpc::SessionCalls> present_calls();

  const rpc::BoundLink link_;
  const std::uint64_t id_;
  const Terms terms_;
  std::atomic<bool> is_closed_{false};

  Mutex mutex_;
  // Those since the last reset of all rows. What becomes of earlier ones no longer matters.
  std::shared_ptr<rpc::SessionCalls> calls_ OXCART_GUARDED_BY(mutex_) =
      std::make_shared<rpc::SessionCalls>();
};

}  // namespace oxcart
