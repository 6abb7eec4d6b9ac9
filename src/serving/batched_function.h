#pragma once

#include <deque>

#include "oxcart/batching/buffer_pool.h"
#include "serving/batch_job.h"
#include "serving/binder.h"
#include "serving/function.h"
#include "serving/paused_calls.h"
#include "serving/split_detector.h"

namespace oxcart {

/// A function whose calls wait, as the bytes they came in, until the policy makes a batch of them.
class BatchedFunction final : public Function, CallOrder::Queue {
 public:
  BatchedFunction(Definition definition, const FunctionHost& host);

  void accept(std::unique_ptr<rpc::Request> request) override;
  void admit_bulky(std::unique_ptr<rpc::Request> request) override;

  std::unique_ptr<rpc::Request> take_bulky() override OXCART_REQUIRES(pool_lock);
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

 private:
  struct Bulky {
    std::unique_ptr<rpc::Request> request;
    CallOrder::Place place;
  };

  void release(const CallOrder::Sequence& sequence) override OXCART_REQUIRES(pool_lock);
  void set_hurried(bool is_hurried) override OXCART_REQUIRES(pool_lock) {
    policy_.set_hurried(is_hurried);
  }

  bool is_bulky(const rpc::Message& message) const;
  void admit(std::unique_ptr<rpc::Request> request, Binder& binder, CallOrder::Place place);
  void enter(std::shared_ptr<BatchedCall> call) OXCART_REQUIRES(pool_lock);
  void count(const CallPolicy::Batch& batch, rpc::TimePoint now);
  void push(std::shared_ptr<BatchedCall> call) OXCART_REQUIRES(pool_lock);

  const Batching& batching_;
  const BatchLimits limits_;
  BufferPool buffers_;
  KnownRecords records_;
  Binder binder_;  // For the thread that reads the links.
  // It is carried from `take_bulky` to `admit_bulky`, by an actor's only worker.
  CallOrder::Place bulky_place_;

  std::deque<Bulky> bulky_ OXCART_GUARDED_BY(pool_lock);
  std::size_t being_admitted_ OXCART_GUARDED_BY(pool_lock) = 0;
  CallPolicy policy_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<std::shared_ptr<BatchedCall>> paused_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<std::shared_ptr<BatchedCall>, CallOrder::Sequence> held_ OXCART_GUARDED_BY(pool_lock);
  SplitDetector splits_ OXCART_GUARDED_BY(pool_lock);
};

}  // namespace oxcart
