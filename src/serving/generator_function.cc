#include "serving/generator_function.h"

#include <algorithm>
#include <utility>

#include "codec/encoder.h"
#include "serving/plain_job.h"
#include "serving/worker_pool.h"

namespace oxcart {

/// One stream. A worker takes it anew after each suspension.
class GeneratorJob final : public PlainJob, ItemSender {
 public:
  GeneratorJob(GeneratorFunction& function, Arrival call, rpc::TimePoint start)
      : PlainJob(function.shared_from_this(), std::move(call), start), generator_(function) {}
  ~GeneratorJob() override {
    if (!request_->answered()) {
      fail({rpc::ErrorKind::kOther, "the server dropped the call without an answer", true});
    }
    generator_.on_stream_ended();
  }

  const rpc::Request& request() const { return *request_; }
  bool can_go_on(rpc::TimePoint now) const {
    return !request_->item_flow().is_paused() || !request_->wanted(now);
  }

  bool prepare(WorkerStages& stages) override {
    if (!resume_) return PlainJob::prepare(stages);
    try {
      begin_trace(suspended_at_);
      if (stage_) Accelerator::get().make_current(stage_->uploader().device());
    } catch (...) {
      reject(current_error(true));  // The handler still runs, to find that it is not wanted.
    }
    run_ = {function_->meter(), rpc::Clock::now()};
    trace_.enter(Phase::kHandler);
    return true;
  }
  Handler take_handler() override { return std::exchange(resume_, nullptr); }

  bool wanted() const override {
    return generator_.stop_error() == nullptr && !request_->answered() && PlainJob::wanted();
  }
  ItemSender* items() override { return this; }

  bool send_item(const Tree& item) override {
    const rpc::TimePoint now = rpc::Clock::now();
    run_.finish(now);
    Encoder encoder(function_->max_message_bytes());
    const rpc::Payload payload = encoder.encode(item, request_->caller());
    function_->meter().count_item();
    has_sent_ = true;
    request_->send_item(payload, now);
    run_ = {function_->meter(), now};
    return !request_->item_flow().is_paused();
  }

  void suspend(std::unique_ptr<Invocation> self, Handler resume) override {
    run_ = {};
    trace_.end();
    suspended_at_ = rpc::Clock::now();
    resume_ = std::move(resume);
    std::unique_ptr<GeneratorJob> job(static_cast<GeneratorJob*>(self.release()));
    // A worker may end the stream, and with it the function, before this returns.
    const std::shared_ptr<Function> function = function_;
    generator_.suspend(job);
    if (job) resume_here(std::move(job));
  }

  static void resume_here(std::unique_ptr<GeneratorJob> job) {
    const Handler resume = job->take_handler();
    resume(std::move(job), {});
  }

  // A stream that was stopped must not look complete.
  void reply(const Tree& result) override {
    const rpc::Error* const stop = generator_.stop_error();
    stop != nullptr ? fail(*stop) : PlainJob::reply(result);
  }
  void fail(const rpc::Error& error) override {
    const rpc::Error* const stop = generator_.stop_error();
    const rpc::Error& cause = stop != nullptr ? *stop : error;
    const bool understates = (stop != nullptr || has_sent_) && !cause.may_have_run();
    PlainJob::fail(understates ? rpc::Error(cause.kind(), cause.what(), true) : cause);
  }

  FairShare::Ticket ticket;

 private:
  GeneratorFunction& generator_;
  Handler resume_;
  bool has_sent_ = false;
  rpc::TimePoint suspended_at_;
};

GeneratorFunction::GeneratorFunction(Definition definition, const FunctionHost& host)
    : PlainFunction(std::move(definition), host) {}

GeneratorFunction::~GeneratorFunction() = default;

std::unique_ptr<Job> GeneratorFunction::make_job(Arrival&& call, rpc::TimePoint now) {
  if (call.request->mode() != rpc::CallMode::kStream)
    return PlainFunction::make_job(std::move(call), now);
  ++streams_;
  meter().count_streams(1);
  return std::make_unique<GeneratorJob>(*this, std::move(call), now);
}

void GeneratorFunction::on_stream_ended() {
  meter().count_streams(-1);
  if (--streams_ == 0) pool().wake();  // It may be waiting to let go of this function.
}

void GeneratorFunction::suspend(std::unique_ptr<GeneratorJob>& job) {
  pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
    if (is_stopped_.load()) return;
    job->can_go_on(job->request().arrival()) ? make_ready(std::move(job))
                                             : stalled_.push_back(std::move(job));
  });
}

void GeneratorFunction::make_ready(std::unique_ptr<GeneratorJob> job) {
  job->ticket = pool().admit(job->request(), 1);
  const Rank rank = job->ticket.rank();
  ready_.emplace(rank, std::move(job));
}

void GeneratorFunction::wake_stalled(rpc::TimePoint now) {
  for (std::unique_ptr<GeneratorJob>& job : stalled_) {
    if (job->can_go_on(now)) make_ready(std::move(job));
  }
  std::erase(stalled_, nullptr);
}

void GeneratorFunction::requeue_resumed() {
  PlainFunction::requeue_resumed();
  wake_stalled(rpc::Clock::now());
}

// A stream that is not wanted still needs a worker, to run its `finally`.
void GeneratorFunction::drop_unwanted(rpc::TimePoint now) {
  PlainFunction::drop_unwanted(now);
  wake_stalled(now);
}

std::optional<Rank> GeneratorFunction::ready_rank(rpc::TimePoint now) const {
  const std::optional<Rank> new_call = PlainFunction::ready_rank(now);
  if (ready_.empty()) return new_call;
  return std::min(ready_.begin()->first, new_call.value_or(ready_.begin()->first));
}

std::unique_ptr<Job> GeneratorFunction::take(rpc::TimePoint now) {
  if (ready_.empty() || ready_rank(now) != ready_.begin()->first) return PlainFunction::take(now);
  std::unique_ptr<GeneratorJob> job = std::move(ready_.extract(ready_.begin()).mapped());
  job->ticket.redeem();
  return job;
}

void GeneratorFunction::fail_all(const rpc::Error& error) {
  PlainFunction::fail_all(error);
  stop_error_ = error;
  is_stopped_ = true;
  for (auto& [rank, job] : std::exchange(ready_, {})) stalled_.push_back(std::move(job));
  for (std::unique_ptr<GeneratorJob>& job : std::exchange(stalled_, {})) {
    post([held = std::make_shared<std::unique_ptr<GeneratorJob>>(std::move(job))] {
      GeneratorJob::resume_here(std::move(*held));
    });
  }
}

}  // namespace oxcart
