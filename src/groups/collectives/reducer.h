#pragma once

#include <cstdint>
#include <memory>

#include "groups/collectives/reducer_context.h"
#include "groups/collectives/reduction.h"
#include "oxcart/backend.h"
#include "oxcart/base/serial_executor.h"

namespace oxcart {

/// Moves an epoch's data, one reduction at a time in the order of their tickets. Each epoch has an
/// executor of its own for that, because a call into Gloo cannot be interrupted: one that is stuck
/// is left behind. After `start`, any thread may use it.
class Reducer {
 public:
  using MakeBackend = decltype(GroupSetup::make_backend);

  /// Keeps `epoch`, of which this is a part, alive until `stop` and the end of the work in hand.
  void start(const std::shared_ptr<ReducerContext>& epoch, MakeBackend make_backend);
  void add(std::uint64_t ticket, std::shared_ptr<Reduction> reduction);
  /// Drops the reductions that have not begun. It does not wait.
  void stop() { executor_.cancel(); }
  /// For an orderly exit, after `stop`. A thread that is still busy at `until` is left behind.
  void await_end(rpc::TimePoint until) { executor_.join(until); }

 private:
  class Worker;

  std::weak_ptr<Worker> worker_;  // The executor owns it, and so frees the backend on its thread.
  SerialExecutor executor_{"oxcart-reducer"};
};

}  // namespace oxcart
