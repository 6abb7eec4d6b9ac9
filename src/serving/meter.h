#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <optional>

#include "oxcart/base/mutex.h"
#include "oxcart/batching/measures.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/request.h"
#include "oxcart/state.h"
#include "oxcart/stats.h"

namespace oxcart {

/// Keeps a function's statistics. Any thread may use it. Count before replying, so that a caller
/// finds its own call counted. Nothing here is inline, so that bench/counters.py can weigh it.
class Meter {
 public:
  /// A run of the handler, which counts as running until `finish` or its destruction.
  class HandlerRun {
   public:
    HandlerRun() = default;
    /// `wait` is that of an unbatched call.
    HandlerRun(Meter& meter, rpc::TimePoint start, std::optional<rpc::Duration> wait = {});
    HandlerRun(HandlerRun&& other) noexcept;
    HandlerRun& operator=(HandlerRun&& other) noexcept;
    ~HandlerRun();

    /// Counts its time, if it has not been.
    void finish(rpc::TimePoint now = rpc::Clock::now());

   private:
    Meter* meter_ = nullptr;
    std::list<rpc::TimePoint>::iterator start_;
  };

  /// Counts a batch, and the waits of its calls, under one lock.
  class Batch {
   public:
    Batch(Meter& meter, std::int64_t rows, CloseReason reason);
    Batch(const Batch&) = delete;
    Batch& operator=(const Batch&) = delete;
    ~Batch();

    void count_wait(rpc::Duration wait);

   private:
    const Lock<> lock_;
    FunctionStats& stats_;
  };

  void count_call();
  void count_error(bool may_have_run);
  void count_unwanted(rpc::Request::Status status);
  void count_padding(Positions positions);
  void count_session();
  void count_session_end(EndReason reason);
  /// `change` is negative for those that have ended.
  void count_streams(std::int64_t change);
  void count_item();

  /// Fills in everything but `queued`.
  FunctionStats stats() const;
  rpc::Duration last_run_time() const { return last_run_time_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> calls_{
      0};  // It is kept apart, to spare the thread that reads the links a lock.
  mutable Mutex mutex_;
  FunctionStats stats_ OXCART_GUARDED_BY(mutex_);
  std::list<rpc::TimePoint> running_ OXCART_GUARDED_BY(mutex_);  // Their starts, the oldest first.
  std::list<rpc::TimePoint> spare_ OXCART_GUARDED_BY(mutex_);    // Nodes for that list.
  std::atomic<rpc::Duration> last_run_time_{};
};

}  // namespace oxcart
