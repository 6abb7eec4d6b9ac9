#include "serving/steps_function.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "serving/steps_jobs.h"
#include "serving/worker_pool.h"

namespace oxcart {

StepsFunction::StepsFunction(Definition definition, const FunctionHost& host)
    : BatchedFunction(std::move(definition), host) {
  if (tools_.options.mode != JoinMode::kStack) {
    throw std::invalid_argument(R"(Steps has one row for each call, so its mode must be "stack")");
  }
  if (pool().size() > 1) {
    throw std::invalid_argument("Steps takes no workers: each step needs the one before it");
  }
}

// Starts and steps alternate, so that a flood of calls which fail to start holds up no stream.
std::optional<Rank> StepsFunction::start_rank(rpc::TimePoint now) const {
  if (room() == 0 || (has_just_started_ && next_step_)) return std::nullopt;
  return BatchedFunction::ready_rank(now);
}

std::optional<Rank> StepsFunction::ready_rank(rpc::TimePoint now) const {
  if (has_job_) return std::nullopt;
  const std::optional<Rank> start = start_rank(now);
  return start || !next_step_ ? start : next_step_->rank();
}

rpc::TimePoint StepsFunction::next_due() const {
  return has_job_ || room() == 0 ? rpc::kNever : BatchedFunction::next_due();
}

// Calls join between two steps, so they need a row and not a free worker. A row whose stream has
// ended counts as free before it is closed, since its caller may have called again by then.
std::size_t StepsFunction::could_start(std::size_t free_workers, rpc::TimePoint now) {
  if (!has_streams() && !has_job_) return BatchedFunction::could_start(free_workers, now);
  const auto runs = [now](const Row& row) { return row.call->is_awaited(now); };
  return tools_.limits.max_size - std::ranges::count_if(rows_, runs);
}

std::unique_ptr<Job> StepsFunction::take(rpc::TimePoint now) {
  if (!start_rank(now)) return take_step();
  set_room(room());
  return BatchedFunction::take(now);
}

std::unique_ptr<BatchJob> StepsFunction::make_job(BatchJob::Calls calls) {
  const bool is_first = rows_.empty();
  for (const auto& slice : calls.slices) {
    auto state = std::make_shared<StateRows>(std::vector{slots_.take()});
    slice.task->set_state(*state);
    rows_.push_back({slice.task, std::move(state)});
  }
  meter().count_streams(std::ssize(calls.slices));
  has_just_started_ = true;
  return make_start_job({shared_from_this(), tools_, store_, begin_job()}, std::move(calls),
                        is_first);
}

std::unique_ptr<Job> StepsFunction::take_step() {
  BatchJob::Calls calls{{}, "step"};
  calls.slices.reserve(rows_.size());
  for (const Row& row : rows_) {
    if (!row.call->request().item_flow().is_paused()) calls.slices.push_back({row.call, 0, 1});
  }
  const auto rows = std::ssize(calls.slices);
  const Meter::Batch counted(
      meter(), rows, rows == tools_.limits.max_size ? CloseReason::kFull : CloseReason::kIdle);
  std::exchange(next_step_, std::nullopt).value().redeem();
  has_just_started_ = false;
  return make_step_job({shared_from_this(), tools_, store_, begin_job()}, std::move(calls));
}

std::shared_ptr<void> StepsFunction::begin_job() {
  has_job_ = true;
  return {nullptr, [this, self = shared_from_this()](void* /*nothing*/) {
            std::vector<Row> stopped;
            pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
              has_job_ = false;
              stopped.swap(stopped_rows_);
              review(rpc::Clock::now());
            });
          }};
}

void StepsFunction::review(rpc::TimePoint now) {
  if (has_job_) return;
  const rpc::Request* can_step = nullptr;
  for (Row& row : rows_) {
    const rpc::Request& request = row.call->request();
    const rpc::Request::Status status = request.status(now);
    if (status == rpc::Request::Status::kWanted ? request.answered()
                                                : row.call->is_over(*this, now)) {
      const bool is_lost = status == rpc::Request::Status::kCallerLost;
      close(std::move(row), is_lost ? EndReason::kLost : EndReason::kClosed);
    } else if (can_step == nullptr && !request.item_flow().is_paused()) {
      can_step = &request;
    }
  }
  std::erase_if(rows_, [](const Row& row) { return !row.call; });
  if (can_step == nullptr) {
    next_step_.reset();
  } else if (!next_step_) {
    next_step_ = pool().admit(*can_step, 1);
  }
  set_hurried(is_hurried_);
}

// While rows run, a call that waited for others to join it would only miss steps.
void StepsFunction::set_hurried(bool is_hurried) {
  is_hurried_ = is_hurried;
  BatchedFunction::set_hurried(is_hurried || !rows_.empty());
}

void StepsFunction::close(Row row, EndReason reason) {
  meter().count_streams(-1);
  post([this, row = std::move(row), reason] {
    const std::vector<std::int64_t>& slots = row.state->slots;
    if (row.call->is_given_to_start()) {
      run_on_close(options().steps.value().on_close, slots, reason);
    }
    pool().enqueue([&]() OXCART_REQUIRES(pool_lock) { slots_.give_back(slots.front()); });
  });
}

void StepsFunction::requeue_resumed() {
  BatchedFunction::requeue_resumed();
  review(rpc::Clock::now());
}

void StepsFunction::drop_unwanted(rpc::TimePoint now) {
  BatchedFunction::drop_unwanted(now);
  review(now);
}

void StepsFunction::fail_all(const rpc::Error& error) {
  BatchedFunction::fail_all(error);
  review(rpc::Clock::now());
  if (has_job_) stopped_rows_ = rows_;
  for (Row& row : std::exchange(rows_, {})) {
    row.call->fail(*this, error);
    close(std::move(row), EndReason::kUndefined);
  }
  next_step_.reset();
}

}  // namespace oxcart
