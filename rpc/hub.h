#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "os/events.h"
#include "os/fd.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/options.h"
#include "oxcart/rpc/request.h"
#include "poller.h"

namespace oxcart::rpc {

/// What a node's links have in common. Futures and requests keep it alive past the node.
struct Hub {
  Hub(NodeOptions node_options, std::shared_ptr<Service> node_service)
      : options(std::move(node_options)), service(std::move(node_service)) {}

  bool inherited() const { return generation != fork_generation(); }
  void check_not_inherited() const {
    if (inherited()) {
      throw Error(
          ErrorKind::kOther,
          "the peer '" + options.name + "' was inherited over a fork: make a new one in the child");
    }
  }

  const NodeOptions options;
  const std::shared_ptr<Service> service;
  const std::uint32_t generation = fork_generation();

  Poller poller;
  /// Has the I/O thread expire calls, trim arenas, forget dead links and redial.
  Alarm sweep;
  std::atomic<bool> draining{false};
};

}  // namespace oxcart::rpc
