#pragma once

#include <memory>

#include "inspect/job_trace.h"
#include "oxcart/rpc/recycling.h"
#include "serving/device_stage.h"
#include "serving/function.h"

namespace oxcart {

/// One call of a function that is not batched, from its decoding to its reply.
class PlainJob : public Job {
 public:
  PlainJob(std::shared_ptr<Function> function, Arrival&& call, rpc::TimePoint start)
      : function_(std::move(function)),
        request_(std::move(call.request)),
        turn_(std::move(call.turn)),
        start_(start) {}
  ~PlainJob() override;

  // NOLINTNEXTLINE(misc-new-delete-overloads): the sized `delete` is its pair.
  static void* operator new(std::size_t size) { return rpc::take_recycled(size); }
  static void operator delete(void* memory, std::size_t size) { rpc::recycle(memory, size); }

  Function& function() const final { return *function_; }
  bool prepare(WorkerStages& stages) override;

  Tree take_arguments() final;
  Context context() const final;
  bool wanted() const override { return request_->wanted(rpc::Clock::now()); }
  void reply(const Tree& result) override;
  void fail(const rpc::Error& error) override;

 protected:
  void begin_trace(rpc::TimePoint queued_at);
  void reject(const rpc::Error& error);

  const std::shared_ptr<Function> function_;
  const std::unique_ptr<rpc::Request> request_;
  Meter::HandlerRun run_;
  JobTrace trace_;
  std::shared_ptr<DeviceStage> stage_;

 private:
  void reply_with_state(const Tree& result, rpc::TimePoint now);

  SessionTurn turn_;
  const rpc::TimePoint start_;
  Transfer arguments_;
  bool are_arguments_taken_ = false;
};

}  // namespace oxcart
