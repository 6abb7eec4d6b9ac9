#pragma once

#include <fmt/format.h>

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "oxcart/base/random.h"
#include "oxcart/base/serial_executor.h"
#include "oxcart/peer.h"
#include "oxcart/rpc/node.h"
#include "runtime/service_router.h"

namespace oxcart {

/// What a built-in service needs of its peer. It may outlive the peer, whose node then refuses all
/// work.
struct PeerContext {
  static PeerContext of(const Peer& peer) {
    peer.node_->check_open();
    return {peer.node_, peer.service_router_, peer.options_, peer.rules_};
  }

  /// Adds a service whose state belongs to `executor`. That keeps the service alive until its last
  /// task, so tasks need not. Throws if the name is taken, or the peer is closed.
  void add_service(const std::string& name, const std::shared_ptr<BuiltinService>& service,
                   SerialExecutor& executor, SerialExecutor::Task on_alarm) const;

  /// Sends a request to a built-in service of the peer `to`.
  template <typename Request>
  rpc::Future submit(std::string_view to, std::string_view service, const Request& request,
                     Duration timeout, Interrupt interrupt = nullptr) const {
    return node->submit(to, ServiceRouter::function(Request::kVerb, service),
                        wire::write(request).payload(), timeout, interrupt);
  }

  /// Unless the peer listens already, it starts to, on the interface of its link to `neighbour`.
  void listen_towards(std::string_view neighbour) const;

  template <typename... Args>
  void log(rpc::LogLevel level, fmt::format_string<Args...> text, Args&&... args) const {
    if (options.log) options.log(level, fmt::format(text, std::forward<Args>(args)...));
  }

  std::shared_ptr<rpc::Node> node;
  std::shared_ptr<ServiceRouter> service_router;
  PeerOptions options;
  DecodeRules rules;
};

/// Runs `task` on `executor` once the call has ended, unless the executor has stopped by then.
void when_done(const rpc::Future& call, SerialExecutor& executor,
               std::function<void(const rpc::Future&)> task);

}  // namespace oxcart
