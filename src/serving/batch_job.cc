#include "serving/batch_job.h"

#include <algorithm>
#include <utility>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/splitter.h"
#include "serving/worker_pool.h"

namespace oxcart {
namespace {

// Whether `text` is the caller's name, or one of the call's items of an Each.
bool has_brought(const BatchedCall& call, std::string_view text) {
  const std::vector<Leaf>& leaves = call.arguments().leaves;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const auto* item = std::get_if<std::string>(std::get_if<Value>(&leaves[i]));
    if (item != nullptr && *item == text && call.rules()[i].values == ValueMode::kEach) return true;
  }
  return call.request().caller() == text;
}

}  // namespace

BatchJob::BatchJob(std::shared_ptr<Function> function, BufferPool& buffers,
                   const BatchLimits& limits, KnownRecords& records,
                   std::vector<CallPolicy::Slice> slices, std::string_view closed_by,
                   std::string warning)
    : function_(std::move(function)),
      options_(function_->options().batch.value()),
      buffers_(buffers),
      limits_(limits),
      records_(records),
      slices_(std::move(slices)),
      closed_by_(closed_by),
      warning_(std::move(warning)) {}

// Other batches may hold the rest of a call, so its request's destructor would come too late.
BatchJob::~BatchJob() {
  end_run(false);  // It may have taken over a run whose download then could not start.
  if (settled_) return;
  fail_all({rpc::ErrorKind::kOther, "the server dropped the call without an answer"});
}

bool BatchJob::prepare(WorkerStages& stages) {
  try {
    if (function_->recorder().is_on()) begin_trace();
    stage_ = stages.find(function_->options());
    assemble();
  } catch (...) {
    fail_all(current_error(false));
    return false;
  }
  for (const auto& slice : slices_) slice.task->mark_started();
  has_started_ = true;
  run_ = {function_->meter(), rpc::Clock::now()};
  trace_.enter(Phase::kHandler);
  return true;
}

void BatchJob::begin_trace() {
  std::vector<JobRecord::TakenCall> calls;
  calls.reserve(slices_.size());
  for (const auto& slice : slices_)
    calls.push_back(JobTrace::call_of(slice.task->request(), slice.rows));
  trace_ = {function_->recorder(), function_->name(), closed_by_, std::move(calls)};
}

void BatchJob::assemble() {
  std::int64_t real_rows = 0;
  for (const auto& slice : slices_) real_rows += slice.rows;
  rows_ = limits_.rounded_up(real_rows);

  const BatchedCall& first = *slices_.front().task;
  BatchBuilder batch(first.arguments(), {options_.mode, 0}, first.rules(), rows_,
                     stage_ ? stage_->uploader().buffers() : buffers_, ItemLife::kUntilFinish);
  CopyPlan plan;
  for (const auto& slice : slices_) {
    batch.check(slice.task->arguments());  // Equal fingerprints are no proof.
    batch.append(slice.task->arguments(), slice.offset, slice.rows, plan);
  }
  plan.run();
  batch.fill(plan);
  plan.run();
  Tree arguments = batch.finish();
  arguments_ =
      stage_ ? stage_->uploader().start(std::move(arguments)) : Transfer{std::move(arguments)};
  if (!options_.pad.empty()) function_->meter().count_padding(batch.positions());
}

Tree BatchJob::take_arguments() {
  Transfer arguments = std::exchange(arguments_, std::nullopt).value();
  return stage_ ? stage_->receive(std::move(arguments)) : std::move(arguments.tree);
}

Context BatchJob::context() const {
  Context context;
  for (const auto& slice : slices_) {
    context.callers.push_back(slice.task->request().caller());
    context.rows_per_call.push_back(slice.rows);
  }
  return context;
}

bool BatchJob::wanted() const {
  const rpc::TimePoint now = rpc::Clock::now();
  return std::ranges::any_of(
      slices_, [now](const auto& slice) { return slice.task->request().wanted(now); });
}

void BatchJob::reply(const Tree& result) {
  if (std::exchange(settled_, true)) return;
  try {
    if (is_on_host(result)) {
      deliver(result);
    } else if (stage_) {
      reply_when_downloaded(result);
    } else {
      deliver(download(result));
    }
  } catch (...) {
    fail_all(current_error(true));
  }
}

void BatchJob::end_run(bool succeeded) {
  if (on_run_end_) std::exchange(on_run_end_, nullptr)(succeeded);
}

// The calls pass to a job of their own, since this one ends with the handler.
void BatchJob::reply_when_downloaded(const Tree& result) {
  const auto rest =
      std::make_shared<BatchJob>(function_, buffers_, limits_, records_, slices_, closed_by_);
  rest->rows_ = rows_;
  rest->run_ = std::move(run_);
  rest->on_run_end_ = std::exchange(on_run_end_, nullptr);
  rest->trace_ = std::move(trace_);
  rest->settled_ = true;
  stage_->reply_later([rest, transfer = start_download(result)]() mutable {
    try {
      rest->deliver(finish_download(std::move(transfer)));
    } catch (...) {
      rest->fail_all(current_error(true));
    }
  });
}

// Throws if the result cannot be split at all.
void BatchJob::deliver(const Tree& result) {
  const rpc::TimePoint now = rpc::Clock::now();
  run_.finish(now);
  end_run(true);
  trace_.enter(Phase::kReply);
  const auto is_from_call = [this](std::string_view text) {
    return std::ranges::any_of(
        slices_, [text](const auto& slice) { return has_brought(*slice.task, text); });
  };
  const Splitter splitter(result, options_.mode, rows_, slices_.size(), is_from_call, &records_);
  Encoder encoder(function_->max_message_bytes());
  std::int64_t row = 0;
  for (std::size_t i = 0; i < slices_.size(); row += slices_[i++].rows) {
    const auto& [call, offset, rows] = slices_[i];
    try {
      call->deliver(*function_, splitter.share(i, row, rows), offset, rows, encoder, now);
    } catch (...) {
      call->fail(*function_, current_error(true));
    }
  }
  trace_.end();
}

void BatchJob::fail(const rpc::Error& error) {
  if (std::exchange(settled_, true)) return;
  run_.finish();
  end_run(false);
  if (!options_.isolate_errors || slices_.size() == 1 || error.kind() != rpc::ErrorKind::kRemote ||
      !has_started_) {
    fail_all(error);
    return;
  }
  trace_.end(&error);
  const std::span<const CallPolicy::Slice> all = slices_;
  retry(all.subspan(all.size() / 2), error);
  retry(all.first(all.size() / 2), error);
}

void BatchJob::retry(std::span<const CallPolicy::Slice> slices, const rpc::Error& error) {
  std::vector<CallPolicy::Slice> half(slices.begin(), slices.end());
  const rpc::TimePoint now = rpc::Clock::now();
  std::erase_if(half, [&](const auto& slice) {
    // The error may be this call's, and no retry will raise it again. Failing the call logs it.
    if (!slice.task->request().wanted(now)) slice.task->fail(*function_, error);
    return slice.task->is_over(*function_, now);
  });
  if (half.empty()) return;
  function_->pool().retry(
      std::make_unique<BatchJob>(function_, buffers_, limits_, records_, std::move(half), "retry"),
      error);
}

void BatchJob::fail_all(const rpc::Error& error) {
  settled_ = true;
  run_ = {};
  end_run(false);
  trace_.enter(Phase::kReply, &error);
  for (const auto& slice : slices_) slice.task->fail(*function_, error);
  trace_.end();
}

}  // namespace oxcart
