#include "serving/batch_job.h"

#include <algorithm>
#include <utility>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/splitter.h"
#include "serving/session_table.h"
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

BatchJob::BatchJob(std::shared_ptr<Function> function, BatchTools& tools, Calls calls)
    : function_(std::move(function)),
      tools_(tools),
      slices_(std::move(calls.slices)),
      closed_by_(calls.closed_by),
      warning_(std::move(calls.warning)) {
  for (const auto& slice : slices_) rows_ += slice.rows;
  rows_ = tools_.limits.rounded_up(rows_);
}

std::unique_ptr<BatchJob> BatchJob::job_for(Calls calls) const {
  return std::make_unique<BatchJob>(function_, tools_, std::move(calls));
}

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
    calls.push_back(JobTrace::call_of(slice.task->request(), slice.task->queued_at(), slice.rows));
  trace_ = {function_->recorder(), function_->name(), closed_by_, std::move(calls)};
}

void BatchJob::assemble() {
  const BatchedCall& first = *slices_.front().task;
  BatchBuilder batch(first.arguments(), {tools_.options.mode, 0}, first.rules(), rows_,
                     stage_ ? stage_->uploader().buffers() : tools_.buffers,
                     ItemLife::kUntilFinish);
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
  if (!tools_.options.pad.empty()) function_->meter().count_padding(batch.positions());
}

Tree BatchJob::take_arguments() {
  Transfer arguments = std::exchange(arguments_, std::nullopt).value();
  Tree tree = stage_ ? stage_->receive(std::move(arguments)) : std::move(arguments.tree);
  SessionTable* const sessions = function_->sessions();
  if (sessions == nullptr) return tree;
  return with_state(sessions->store().gather(state_owners(), rows_, device_of(stage_)), &tree);
}

Context BatchJob::context() const {
  Context context;
  for (const auto& slice : slices_) {
    context.callers.push_back(slice.task->request().caller());
    context.rows_per_call.push_back(slice.rows);
    if (const StateRows* const state = slice.task->state()) {
      context.slots.insert(context.slots.end(), state->slots.begin(), state->slots.end());
    }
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
    take_result(result);
    trace_.end();
  } catch (...) {
    fail_all(current_error(true));
  }
}

void BatchJob::take_result(const Tree& result) {
  SessionTable* const sessions = function_->sessions();
  if (sessions == nullptr) return reply_from_any_device(result, std::nullopt);
  std::vector<Tree> parts = unpack(result, 2, "(state, result)");
  reply_from_any_device(parts[1],
                        sessions->store().check(std::move(parts[0]), state_owners(), rows_));
}

void BatchJob::reply_from_any_device(const Tree& result, Update update) {
  if (is_on_host(result)) {
    deliver(result, update);
  } else if (stage_) {
    reply_when_downloaded(result, std::move(update));
  } else {
    deliver(download(result), update);
  }
}

void BatchJob::end_run(bool succeeded) {
  if (on_run_end_) std::exchange(on_run_end_, nullptr)(succeeded);
}

// The calls pass to a job of their own, since this one ends with the handler. The state is copied
// first, so that the copy is complete once the download is.
void BatchJob::reply_when_downloaded(const Tree& result, Update update) {
  if (update) update->state = clone(std::move(update->state));
  const auto rest = std::make_shared<BatchJob>(function_, tools_, Calls{slices_, closed_by_});
  rest->run_ = std::move(run_);
  rest->on_run_end_ = std::exchange(on_run_end_, nullptr);
  rest->trace_ = std::move(trace_);
  rest->settled_ = true;
  stage_->reply_later(
      [rest, update = std::move(update), transfer = start_download(result)]() mutable {
        try {
          rest->deliver(finish_download(std::move(transfer)), update);
          rest->trace_.end();
        } catch (...) {
          rest->fail_all(current_error(true));
        }
      });
}

void BatchJob::deliver(const Tree& result, const Update& update) {
  const rpc::TimePoint now = begin_replies();
  const std::vector<bool> is_answered =
      deal(result, [&](std::size_t i, const Share& share, Encoder& encoder) {
        const auto& [call, offset, rows] = slices_[i];
        return call->deliver(*function_, share, offset, rows, encoder, now);
      });
  if (!update) return;
  try {
    function_->sessions()->store().scatter(*update, state_owners(), is_answered);
  } catch (const std::exception&) {
    for (const auto& slice : slices_) slice.task->spoil_session();
  }
}

rpc::TimePoint BatchJob::begin_replies() {
  const rpc::TimePoint now = rpc::Clock::now();
  run_.finish(now);
  end_run(true);
  trace_.enter(Phase::kReply);
  return now;
}

std::vector<bool> BatchJob::deal(const Tree& result,
                                 FunctionRef<bool(std::size_t, const Share&, Encoder&)> give) {
  const auto is_from_call = [this](std::string_view text) {
    return std::ranges::any_of(
        slices_, [text](const auto& slice) { return has_brought(*slice.task, text); });
  };
  const Splitter splitter(result, tools_.options.mode, rows_, slices_.size(), is_from_call,
                          &tools_.records);
  Encoder encoder(function_->max_message_bytes());
  std::vector<bool> has_share(slices_.size());
  std::int64_t row = 0;
  for (std::size_t i = 0; i < slices_.size(); row += slices_[i++].rows) {
    try {
      has_share[i] = give(i, splitter.share(i, row, slices_[i].rows), encoder);
    } catch (...) {
      slices_[i].task->fail(*function_, current_error(true));
    }
  }
  return has_share;
}

std::vector<StateRows*> BatchJob::state_owners() const {
  std::vector<StateRows*> owners;
  owners.reserve(slices_.size());
  for (const auto& slice : slices_) owners.push_back(slice.task->state());
  return owners;
}

void BatchJob::fail(const rpc::Error& error) {
  if (std::exchange(settled_, true)) return;
  run_.finish();
  end_run(false);
  if (!tools_.options.isolate_errors || slices_.size() == 1 ||
      error.kind() != rpc::ErrorKind::kRemote || !has_started_) {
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
  function_->pool().retry(job_for({std::move(half), "retry"}), error);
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
