#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "inspect/job_trace.h"
#include "oxcart/batching/batch_policy.h"
#include "oxcart/batching/buffer_pool.h"
#include "oxcart/batching/known_records.h"
#include "oxcart/rpc/recycling.h"
#include "serving/batched_call.h"
#include "serving/device_stage.h"
#include "serving/function.h"

namespace oxcart {

using CallPolicy = BatchPolicy<std::shared_ptr<BatchedCall>, rpc::Recycling>;

/// One batch of calls, from its assembly to their replies. No tensor is made per call.
class BatchJob final : public Job {
 public:
  /// `buffers`, `limits`, `records` and `closed_by` must live as long as `function`.
  BatchJob(std::shared_ptr<Function> function, BufferPool& buffers, const BatchLimits& limits,
           KnownRecords& records, std::vector<CallPolicy::Slice> slices, std::string_view closed_by,
           std::string warning = {});
  ~BatchJob() override;

  /// `callback` is told once whether the handler succeeded, with no lock held.
  void before_answering(std::function<void(bool)> callback) { on_run_end_ = std::move(callback); }

  Function& function() const override { return *function_; }
  bool prepare(WorkerStages& stages) override;

  Tree take_arguments() override;
  Context context() const override;
  bool wanted() const override;
  std::string take_warning() override { return std::move(warning_); }
  void reply(const Tree& result) override;
  void fail(const rpc::Error& error) override;

 private:
  void begin_trace();
  void assemble();
  void end_run(bool succeeded);
  void reply_when_downloaded(const Tree& result);
  void deliver(const Tree& result);
  void retry(std::span<const CallPolicy::Slice> slices, const rpc::Error& error);
  void fail_all(const rpc::Error& error);

  const std::shared_ptr<Function> function_;
  const Batching& options_;
  BufferPool& buffers_;
  const BatchLimits& limits_;
  KnownRecords& records_;
  std::vector<CallPolicy::Slice> slices_;
  const std::string_view closed_by_;
  std::string warning_;
  std::shared_ptr<DeviceStage> stage_;
  std::optional<Transfer> arguments_;
  std::int64_t rows_ = 0;  // Fillers included.
  Meter::HandlerRun run_;
  std::function<void(bool)> on_run_end_;
  JobTrace trace_;
  bool has_started_ = false;
  bool settled_ = false;  // Each slice has been answered, or passed to a retry.
};

}  // namespace oxcart
