#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "link/budget_driver.h"
#include "link/observer_slot.h"
#include "link/poller.h"
#include "link/supervision.h"
#include "os/events.h"
#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/options.h"
#include "oxcart/rpc/request.h"
#include "protocol/function_list.h"
#include "transport/tls.h"

namespace oxcart::rpc {

/// What a node's links have in common. Futures and requests keep it alive past the node.
struct NodeState {
  NodeState(NodeOptions node_options, std::shared_ptr<Service> node_service)
      : options(std::move(node_options)),
        service(std::move(node_service)),
        tls(options.token.empty() ? nullptr : std::make_shared<const TlsContext>(options.token)) {}

  bool inherited() const { return generation != fork_generation(); }
  void check_not_inherited() const {
    if (inherited()) {
      throw Error(
          ErrorKind::kOther,
          "the peer '" + options.name + "' was inherited over a fork: make a new one in the child");
    }
  }

  void log(LogLevel level, std::string_view message) const {
    if (options.log) options.log(level, options.name + ": " + std::string(message));
  }
  std::vector<FunctionList::Change> listed_functions() const {
    const Lock lock(functions_mutex);
    return options.lists_functions ? functions.all() : std::vector<FunctionList::Change>();
  }
  void sweep_soon() { sweep.ring_by(sweep_not_before.load()); }

  const NodeOptions options;
  const std::shared_ptr<Service> service;
  const std::shared_ptr<const TlsContext> tls;  ///< Null without a token.
  const std::uint32_t generation = fork_generation();
  const TimePoint born = Clock::now();

  mutable Mutex functions_mutex;  ///< No other lock is taken under it.
  FunctionList functions OXCART_GUARDED_BY(functions_mutex);
  BudgetDriver budget{options.limits.max_total_queued_bytes};
  ObserverSlot observer;
  Supervision supervision;
  Poller poller{options.spin, options.readers};
  /// When it rings, the I/O thread visits every link: see `Connector::sweep`.
  Alarm sweep;
  std::atomic<TimePoint> sweep_not_before{Clock::now()};
  std::atomic<bool> draining{false};
  std::atomic<std::int64_t> streams{0};      ///< How many links to other peers have one.
  std::atomic<std::uint32_t> unanswered{0};  ///< Incoming calls that await an answer.
  std::atomic<std::uint64_t> refused{0};     ///< Incoming calls that were refused.
};

}  // namespace oxcart::rpc
