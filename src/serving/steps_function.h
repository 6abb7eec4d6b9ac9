#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "serving/batched_function.h"
#include "state/slot_pool.h"

namespace oxcart {

/// A streaming function whose calls share batches. Calls wait to join as they do for any batch.
/// It has one job at a time, which either starts the calls that join or steps those that run.
class StepsFunction final : public BatchedFunction {
 public:
  /// Throws `std::invalid_argument`.
  StepsFunction(Definition definition, const FunctionHost& host);

  void requeue_resumed() override OXCART_REQUIRES(pool_lock);
  std::optional<Rank> ready_rank(rpc::TimePoint now) const override OXCART_REQUIRES(pool_lock);
  rpc::TimePoint next_due() const override OXCART_REQUIRES(pool_lock);
  std::unique_ptr<Job> take(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void drop_unwanted(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void fail_all(const rpc::Error& error) override OXCART_REQUIRES(pool_lock);
  std::size_t could_start(std::size_t free_workers, rpc::TimePoint now) override
      OXCART_REQUIRES(pool_lock);
  bool has_streams() const override OXCART_REQUIRES(pool_lock) { return slots_.in_use() > 0; }

 private:
  struct Row {
    std::shared_ptr<BatchedCall> call;
    std::shared_ptr<StateRows> state;
  };

  std::unique_ptr<BatchJob> make_job(BatchJob::Calls calls) override OXCART_REQUIRES(pool_lock);
  void set_hurried(bool is_hurried) override OXCART_REQUIRES(pool_lock);
  bool may_be_passed() const override OXCART_REQUIRES(pool_lock) {
    return BatchedFunction::may_be_passed() || static_cast<std::int64_t>(queued()) >= room();
  }

  std::int64_t room() const OXCART_REQUIRES(pool_lock) {
    return tools_.limits.max_size - slots_.in_use();
  }
  /// The rank of the calls that should join now, if any.
  std::optional<Rank> start_rank(rpc::TimePoint now) const OXCART_REQUIRES(pool_lock);
  std::unique_ptr<Job> take_step() OXCART_REQUIRES(pool_lock);
  /// Makes what a job and its retries hold. The next job can come once they have let go of it.
  std::shared_ptr<void> begin_job() OXCART_REQUIRES(pool_lock);
  /// Closes the rows that have ended, and finds whether any can step.
  void review(rpc::TimePoint now) OXCART_REQUIRES(pool_lock);
  void close(Row row, EndReason reason) OXCART_REQUIRES(pool_lock);

  std::unique_ptr<StateStore> store_;  // It belongs to the job, and is new for each run of rows.

  std::vector<Row> rows_ OXCART_GUARDED_BY(pool_lock);  // In the order of joining.
  // Those that `fail_all` has closed, while a job still uses their state.
  std::vector<Row> stopped_rows_ OXCART_GUARDED_BY(pool_lock);
  SlotPool slots_ OXCART_GUARDED_BY(pool_lock);
  std::optional<FairShare::Ticket> next_step_ OXCART_GUARDED_BY(pool_lock);  // If a row can step.
  bool has_job_ OXCART_GUARDED_BY(pool_lock) = false;
  bool has_just_started_ OXCART_GUARDED_BY(pool_lock) = false;  // The last job was a start.
  bool is_hurried_ OXCART_GUARDED_BY(pool_lock) = false;
};

}  // namespace oxcart
