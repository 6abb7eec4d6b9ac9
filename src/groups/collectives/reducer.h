#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "groups/collectives/reducer_context.h"
#include "groups/collectives/reduction.h"
#include "oxcart/backend.h"

namespace oxcart {

/// The thread that moves an epoch's data, one reduction at a time in the order of their tickets.
/// Any thread may use it.
class Reducer {
 public:
  using MakeBackend = decltype(GroupSetup::make_backend);

  /// Starts a thread, which keeps `epoch` and this, a part of it, alive until `stop`.
  void start(const std::shared_ptr<ReducerContext>& epoch, MakeBackend make_backend);
  void add(std::uint64_t ticket, std::shared_ptr<Reduction> reduction);
  void stop();
  /// For an orderly exit. A thread that is stuck in its backend is left behind at `until`.
  void await_end(rpc::TimePoint until);

 private:
  void run(const std::shared_ptr<ReducerContext>& epoch, MakeBackend make_backend);
  /// Null after `stop`.
  std::shared_ptr<Reduction> next(std::uint64_t ticket);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, std::shared_ptr<Reduction>> queue_;
  bool is_stopped_ = false;
  bool is_running_ = false;
};

}  // namespace oxcart
