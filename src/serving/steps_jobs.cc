#include "serving/steps_jobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "oxcart/tree/convert.h"

namespace oxcart {
namespace {

void add_flags(const Leaf& leaf, std::vector<bool>& flags) {
  const auto* const value = std::get_if<Value>(&leaf);
  const auto* const array = std::get_if<Array>(&leaf);
  if (const auto* flag = std::get_if<bool>(value)) return flags.push_back(*flag);
  if (array == nullptr || !array->holds<bool>()) {
    throw BatchError(fmt::format("the step's done must hold bools, but it has {}", describe(leaf)));
  }
  const Array dense = array->is_contiguous() ? *array : array->clone();
  for (const char byte : std::string_view(dense.data, dense.nbytes())) flags.push_back(byte != 0);
}

// `done` has a flag for each row or for each call, or is one bool for all.
std::vector<bool> read_done(const Tree& done, std::size_t calls, std::int64_t rows) {
  std::vector<bool> flags;
  for (const Leaf& leaf : done.leaves) add_flags(leaf, flags);
  const bool is_lone = done.structure.nodes().front().kind == NodeKind::kLeaf;
  if (is_lone &&
      (std::holds_alternative<Value>(done.leaves[0]) || shape_of(done.leaves[0]).empty()))
    flags.resize(calls, flags.front());
  if (flags.size() != calls && std::ssize(flags) != rows) {
    throw BatchError(
        fmt::format("the step's done must have a bool for each of its {} rows, but it has {}", rows,
                    flags.size()));
  }
  return flags;
}

// Its base comes before `BatchJob`, so that the claim outlasts the failing of a dropped job's
// calls.
struct HasStepsHost {
  StepsHost host;
};

class StartJob final : HasStepsHost, public BatchJob {
 public:
  StartJob(const StepsHost& steps, Calls calls, bool is_first, bool is_retry = false)
      : HasStepsHost{steps},
        BatchJob(steps.function, steps.tools, std::move(calls)),
        is_first_(is_first),
        is_retry_(is_retry) {}

  Tree take_arguments() override {
    set_given(true);
    return BatchJob::take_arguments();
  }

  void fail(const rpc::Error& error) override {
    // The calls of a retry have been given to the start function once already.
    if (!error.may_have_run() && !is_retry_) set_given(false);
    BatchJob::fail(error);
  }

 private:
  void set_given(bool is_given) const {
    for (const auto& slice : slices_) slice.task->set_given_to_start(is_given);
  }

  void assemble() override {
    if (is_first_) host.store = nullptr;
    BatchJob::assemble();
  }

  void take_result(const Tree& result) override {
    const rpc::TimePoint now = begin_replies();
    for (const auto& slice : slices_) slice.task->set_queued_at(now);
    std::unique_ptr<StateStore> made;
    if (!host.store) made = std::make_unique<StateStore>(result, function_->state_device());
    StateStore& store = made ? *made : *host.store;
    const std::vector<StateRows*> owners = state_owners();
    store.scatter(store.check(result, owners, rows_), owners, std::vector(owners.size(), true));
    if (made) host.store = std::move(made);
  }

  std::unique_ptr<BatchJob> job_for(Calls calls) const override {
    return std::make_unique<StartJob>(host, std::move(calls), false, true);
  }

  const bool is_first_;
  const bool is_retry_;
};

class StepJob final : HasStepsHost, public BatchJob {
 public:
  StepJob(const StepsHost& steps, Calls calls)
      : HasStepsHost{steps}, BatchJob(steps.function, steps.tools, std::move(calls)) {}

  Handler take_handler() override {
    return [function = function_](std::unique_ptr<Invocation> job, StartLock start_lock) {
      function->options().steps.value().step(std::move(job), std::move(start_lock));
    };
  }

  Tree take_arguments() override {
    if (stage_) Accelerator::get().make_current(stage_->uploader().device());
    return with_state(host.store->gather(state_owners(), rows_, device_of(stage_)), nullptr);
  }

 private:
  void assemble() override {}

  // The next step needs to know which rows are done, so the download is waited for.
  void take_result(const Tree& result) override {
    std::vector<Tree> parts = unpack(result, 3, "(state, items, done)");
    const std::vector<StateRows*> owners = state_owners();
    const StateStore::Update update = host.store->check(std::move(parts[0]), owners, rows_);
    const std::vector<bool> is_done = read_done(download(parts[2]), slices_.size(), rows_);
    const Tree items = download(parts[1]);
    const rpc::TimePoint now = begin_replies();
    const auto give = [&](std::size_t i, const Share& share, Encoder& encoder) {
      slices_[i].task->set_queued_at(now);
      return slices_[i].task->deliver_item(*function_, share, is_done[i], encoder, now);
    };
    host.store->scatter(update, owners, deal(items, give));
  }

  std::unique_ptr<BatchJob> job_for(Calls calls) const override {
    return make_step_job(host, std::move(calls));
  }
};

}  // namespace

std::unique_ptr<BatchJob> make_start_job(const StepsHost& host, BatchJob::Calls calls,
                                         bool is_first) {
  return std::make_unique<StartJob>(host, std::move(calls), is_first);
}

std::unique_ptr<BatchJob> make_step_job(const StepsHost& host, BatchJob::Calls calls) {
  return std::make_unique<StepJob>(host, std::move(calls));
}

}  // namespace oxcart
