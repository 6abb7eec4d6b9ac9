#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

#include "oxcart/batching/buffer_pool.h"
#include "serving/batch_job.h"
#include "serving/binder.h"
#include "serving/function.h"
#include "serving/paused_calls.h"
#include "serving/split_detector.h"

namespace oxcart {

/// A function whose calls wait, as the bytes they came in, until the policy makes a batch of them.
class BatchedFunction : public Function {
 public:
  BatchedFunction(Definition definition, const FunctionHost& host);

  void accept(Arrival call) override;
  void admit_bulky(Arrival call) override;

  Arrival take_bulky() override OXCART_REQUIRES(pool_lock);
  void requeue_resumed() override OXCART_REQUIRES(pool_lock);
  std::optional<Rank> ready_rank(rpc::TimePoint now) const override OXCART_REQUIRES(pool_lock) {
    return policy_.ready_rank(now);
  }
  rpc::TimePoint next_due() const override OXCART_REQUIRES(pool_lock) { return policy_.next_due(); }
  std::unique_ptr<Job> take(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void drop_unwanted(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void fail_all(const rpc::Error& error) override OXCART_REQUIRES(pool_lock);
  void on_departed(const void* caller_key) override OXCART_REQUIRES(pool_lock) {
    policy_.on_departure(caller_key);
  }
  void drain() override OXCART_REQUIRES(pool_lock) { policy_.drain(); }
  std::size_t queued() const override OXCART_REQUIRES(pool_lock) {
    return policy_.size() + paused_.size() + held_.size() + bulky_.size() + being_admitted_;
  }
  std::size_t could_start(std::size_t free_workers, rpc::TimePoint /*now*/) override
      OXCART_REQUIRES(pool_lock) {
    return free_workers * std::min<std::size_t>(batching_.max_size, UINT32_MAX);
  }

 protected:
  /// Makes the job for a batch of calls that have left the queue.
  virtual std::unique_ptr<BatchJob> make_job(BatchJob::Calls calls) OXCART_REQUIRES(pool_lock);
  void set_hurried(bool is_hurried) override OXCART_REQUIRES(pool_lock) {
    policy_.set_hurried(is_hurried);
  }
  /// Whether a call that is queued now may wait for so long that an actor's later calls must pass
  /// it.
  virtual bool may_be_passed() const OXCART_REQUIRES(pool_lock) {
    // Only a full batch will do, and the calls that fill it may come after any that waited for it.
    return batching_.max_wait == rpc::Duration::max();
  }
  void set_room(std::int64_t rows) OXCART_REQUIRES(pool_lock) { policy_.set_room(rows); }

  BatchTools tools_;

 private:
  void release(const CallOrder::Sequence& sequence) override OXCART_REQUIRES(pool_lock);

  bool is_bulky(const rpc::Message& message) const;
  void admit(Arrival arrival, Binder& binder);
  void check_session_rows(const SessionTurn& turn, std::int64_t rows, const Extents& extents) const;
  void enter(std::shared_ptr<BatchedCall> call) OXCART_REQUIRES(pool_lock);
  void count(const CallPolicy::Batch& batch, rpc::TimePoint now);
  void push(std::shared_ptr<BatchedCall> call) OXCART_REQUIRES(pool_lock);

  const Batching& batching_;
  Binder binder_;

  std::deque<Arrival> bulky_ OXCART_GUARDED_BY(pool_lock);
  std::size_t being_admitted_ OXCART_GUARDED_BY(pool_lock) = 0;
  CallPolicy policy_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<std::shared_ptr<BatchedCall>> paused_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<std::shared_ptr<BatchedCall>, CallOrder::Sequence> held_ OXCART_GUARDED_BY(pool_lock);
  SplitDetector splits_ OXCART_GUARDED_BY(pool_lock);
};

}  // namespace oxcart
