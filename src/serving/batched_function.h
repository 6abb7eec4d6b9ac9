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
  BatchedFunction(Definition definition, std::shared_ptr<WorkerPool> pool, const PeerOptions& peer);

  void accept(std::unique_ptr<rpc::Request> request) override;
  void admit_bulky(std::unique_ptr<rpc::Request> request) override;

  std::unique_ptr<rpc::Request> take_bulky() override;
  void requeue_resumed() override;
  std::optional<Rank> ready_rank(rpc::TimePoint now) const override {
    return policy_.ready_rank(now);
  }
  rpc::TimePoint next_due() const override { return policy_.next_due(); }
  std::unique_ptr<Job> take(rpc::TimePoint now) override;
  void drop_unwanted(rpc::TimePoint now) override;
  void fail_all(const rpc::Error& error) override;
  void on_departed(const void* caller_key) override { policy_.on_departure(caller_key); }
  void drain() override { policy_.drain(); }
  std::size_t queued() const override {
    return policy_.size() + siding_.size() + held_.size() + bulky_.size() + being_admitted_;
  }

 private:
  struct Bulky {
    std::unique_ptr<rpc::Request> request;
    CallOrder::Place place;
  };

  void release(const CallOrder::Run& run) override;
  void set_hurried(bool is_hurried) override { policy_.set_hurried(is_hurried); }

  bool is_bulky(const rpc::Message& message) const;
  void admit(std::unique_ptr<rpc::Request> request, Binder& binder, CallOrder::Place place);
  void enter(std::shared_ptr<BatchedCall> call);
  void count(const CallPolicy::Batch& batch, rpc::TimePoint now);
  void push(std::shared_ptr<BatchedCall> call);

  const Batching& batching_;
  const BatchLimits limits_;
  BufferPool buffers_;
  KnownRecords records_;
  Binder binder_;  // For the thread that reads the links.
  // Under the pool's lock.
  std::deque<Bulky> bulky_;
  CallOrder::Place bulky_place_;  // From `take_bulky` to `admit_bulky`. An actor has one worker.
  std::size_t being_admitted_ = 0;
  CallPolicy policy_;
  PausedCalls<std::shared_ptr<BatchedCall>> siding_;
  PausedCalls<std::shared_ptr<BatchedCall>, CallOrder::Run> held_;
  SplitDetector splits_;
};

}  // namespace oxcart
