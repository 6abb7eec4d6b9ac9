#pragma once

#include <memory>

#include "serving/batch_job.h"

// The two kinds of job that a `StepsFunction` has.

namespace oxcart {

/// What such a job gets from its function.
struct StepsHost {
  std::shared_ptr<Function> function;
  BatchTools& tools;
  std::unique_ptr<StateStore>& store;
  std::shared_ptr<void> claim;  ///< The function's next job waits until no job holds this.
};

/// It runs `start`, and stores the state. With `is_first` no row is running, so the state may have
/// a new form.
std::unique_ptr<BatchJob> make_start_job(const StepsHost& host, BatchJob::Calls calls,
                                         bool is_first);
/// It runs `step`, sends the items, and ends the calls that are done.
std::unique_ptr<BatchJob> make_step_job(const StepsHost& host, BatchJob::Calls calls);

}  // namespace oxcart
