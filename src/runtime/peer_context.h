#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "oxcart/base/random.h"
#include "oxcart/peer.h"
#include "oxcart/rpc/node.h"
#include "runtime/service_router.h"
#include "runtime/strand.h"

namespace oxcart {

/// What a resident needs of its peer. It may outlive the peer, whose node then refuses all work.
struct PeerContext {
  static PeerContext of(const Peer& peer) {
    peer.node_->check_open();
    return {peer.node_, peer.service_router_, peer.options_, peer.rules_};
  }

  /// The strand starts first, since the peer may stop a resident as soon as it has one.
  void settle(const std::string& name, const std::shared_ptr<BuiltinService>& resident,
              Strand& strand, Strand::Task on_alarm) const;

  template <typename... Args>
  void log(rpc::LogLevel level, fmt::format_string<Args...> text, Args&&... args) const {
    if (options.log) options.log(level, fmt::format(text, std::forward<Args>(args)...));
  }

  std::shared_ptr<rpc::Node> node;
  std::shared_ptr<ServiceRouter> service_router;
  PeerOptions options;
  DecodeRules rules;
};

/// A message of a resident's, which holds no tree.
inline rpc::Payload note(std::string_view body) { return {{}, body, {}}; }

}  // namespace oxcart
