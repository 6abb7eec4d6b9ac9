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
#include "state/state_store.h"

namespace oxcart {

using CallPolicy = BatchPolicy<std::shared_ptr<BatchedCall>, rpc::Recycling>;

/// What the batches of one function share.
struct BatchTools {
  explicit BatchTools(const Batching& batching)
      : options(batching), limits{batching.max_size, batching.max_cost, batching.sizes} {}

  const Batching& options;
  const BatchLimits limits;
  BufferPool buffers;
  KnownRecords records;
};

/// One batch of calls, from its assembly to their replies. No tensor is made per call.
class BatchJob : public Job {
 public:
  struct Calls {
    std::vector<CallPolicy::Slice> slices;
    std::string_view closed_by;  ///< A constant.
    std::string warning{};
  };

  /// `tools` must live as long as `function`.
  BatchJob(std::shared_ptr<Function> function, BatchTools& tools, Calls calls);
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

 protected:
  /// Makes `arguments_`, on the worker.
  virtual void assemble();
  /// Takes the handler's result. If it throws, all the calls fail.
  virtual void take_result(const Tree& result);
  /// Another job of this kind, for some of its calls.
  virtual std::unique_ptr<BatchJob> job_for(Calls calls) const;

  /// Ends the handler's run, and returns the time.
  rpc::TimePoint begin_replies();
  /// Gives each call its share of `result`, through `give(call's index, share, encoder)`. Returns
  /// which of them got one. Throws if the result cannot be split at all.
  std::vector<bool> deal(const Tree& result,
                         FunctionRef<bool(std::size_t, const Share&, Encoder&)> give);
  std::vector<StateRows*> state_owners() const;

  const std::shared_ptr<Function> function_;
  BatchTools& tools_;
  const std::vector<CallPolicy::Slice> slices_;
  std::shared_ptr<DeviceStage> stage_;
  std::optional<Transfer> arguments_;
  std::int64_t rows_ = 0;  // Fillers included.

 private:
  using Update = std::optional<StateStore::Update>;

  void begin_trace();
  void end_run(bool succeeded);
  void reply_from_any_device(const Tree& result, Update update);
  void reply_when_downloaded(const Tree& result, Update update);
  void deliver(const Tree& result, const Update& update);
  void retry(std::span<const CallPolicy::Slice> slices, const rpc::Error& error);
  void fail_all(const rpc::Error& error);

  const std::string_view closed_by_;
  std::string warning_;
  Meter::HandlerRun run_;
  std::function<void(bool)> on_run_end_;
  JobTrace trace_;
  bool has_started_ = false;
  bool settled_ = false;  // Each slice has been answered, or passed to a retry.
};

}  // namespace oxcart
