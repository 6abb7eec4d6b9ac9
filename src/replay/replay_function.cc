#include "replay/replay_function.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "codec/decoder.h"
#include "serving/plain_job.h"
#include "serving/worker_pool.h"

namespace oxcart {
namespace {

// Shards of one replay can each wait for the calls that wait at the other, so such calls move on.
constexpr Duration kWaitAtShard = std::chrono::milliseconds(20);

}  // namespace

class ReplayFunction::ReplayJob final : public PlainJob {
 public:
  using PlainJob::PlainJob;
  using PlainJob::reject;

  bool prepare(WorkerStages& /*stages*/) override { return true; }
  rpc::Request& request() const { return *request_; }
  rpc::TimePoint due() const {
    return std::min(request_->deadline(),
                    after(request_->arrival(), moves_on() ? kWaitAtShard : call_.timeout));
  }
  /// A timeout of its own would start anew at each shard.
  bool moves_on() const { return request_->may_move() && call_.timeout == Duration::max(); }
  std::pair<std::int64_t, rpc::TimePoint> order() const {
    return {-std::int64_t{request_->priority()}, request_->arrival()};
  }

  /// Returns whether the call has been answered.
  bool attempt(ReplayFunction& function) {
    try {
      const rpc::TimePoint now = rpc::Clock::now();
      if (!call_.attempt) {
        call_ = function.read_(
            decode_arguments(request_->message(), function.rules(), SmallArrays::kCopied), function,
            *request_);
      }
      if (function.side_ && !function.table_->is_open(*function.side_)) return false;
      begin_trace(request_->arrival());
      run_ = {function.meter(), now, now - request_->arrival()};
      trace_.enter(Phase::kHandler);
      if (const std::optional<Tree> result = call_.attempt()) {
        reply(*result);
        return true;
      }
      run_ = {};
      trace_.end();
      return false;
    } catch (const rpc::Error& error) {
      reject(error);
    } catch (const std::invalid_argument& error) {
      reject({rpc::ErrorKind::kBatch, error.what()});  // In Python, that too is a ValueError.
    } catch (...) {
      reject(current_error(false));
    }
    return true;
  }

 private:
  ReplayCall call_;
};

Definition ReplayFunction::define(std::string name, std::shared_ptr<ReplayTable> table,
                                  std::optional<ReplayTable::Side> side, ReadCall read) {
  const auto handler = [](std::unique_ptr<Invocation> call, StartLock /*start_lock*/) {
    std::unique_ptr<ReplayJob> job(static_cast<ReplayJob*>(call.release()));
    auto& function = static_cast<ReplayFunction&>(job->function());
    function.run(std::move(job));
  };
  Definition definition{std::move(name), handler, {}};
  definition.options.make_function = [table = std::move(table), side, read = std::move(read)](
                                         Definition own, const FunctionHost& host) {
    return std::make_shared<ReplayFunction>(std::move(own), host, table, side, read);
  };
  return definition;
}

ReplayFunction::ReplayFunction(Definition definition, const FunctionHost& host,
                               std::shared_ptr<ReplayTable> table,
                               std::optional<ReplayTable::Side> side, ReadCall read)
    : PlainFunction(std::move(definition), host),
      table_(std::move(table)),
      side_(side),
      read_(std::move(read)) {
  if (side_) table_->watch(this, [workers = &pool()] { workers->wake(); });
}

ReplayFunction::~ReplayFunction() { table_->watch(this, nullptr); }

std::unique_ptr<Job> ReplayFunction::make_job(Arrival&& call, rpc::TimePoint now) {
  return std::make_unique<ReplayJob>(shared_from_this(), std::move(call), now);
}

void ReplayFunction::run(std::unique_ptr<ReplayJob> job) {
  if (job->attempt(*this)) return;
  pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
    if (stopped_) return job->reject(*stopped_);
    if (drop_if_unwanted(job->request(), rpc::Clock::now())) return;
    due_ = std::min(due_, job->due());
    const auto place = std::ranges::upper_bound(waiting_, job->order(), {}, &ReplayJob::order);
    waiting_.insert(place, std::move(job));
  });
}

// A caller that does not read its replies gets no more of them.
ReplayFunction::Jobs::const_iterator ReplayFunction::first_ready() const {
  if (waiting_.empty() || !table_->is_open(*side_)) return waiting_.end();
  return std::ranges::find_if(waiting_,
                              [](const auto& job) { return !job->request().flow().is_paused(); });
}

std::optional<Rank> ReplayFunction::ready_rank(rpc::TimePoint now) const {
  if (now < due_ && first_ready() == waiting_.end()) return PlainFunction::ready_rank(now);
  return Rank{std::numeric_limits<std::int64_t>::min()};  // Their turn has come once already.
}

rpc::TimePoint ReplayFunction::next_due() const { return due_; }

std::unique_ptr<Job> ReplayFunction::take(rpc::TimePoint now) {
  if (now >= due_) {
    drop_unwanted(now);
    return nullptr;
  }
  const auto ready = first_ready();
  if (ready == waiting_.end()) {  // The side may have closed since `ready_rank`.
    return PlainFunction::ready_rank(now) ? PlainFunction::take(now) : nullptr;
  }
  std::unique_ptr<ReplayJob> job = std::move(waiting_[ready - waiting_.begin()]);
  waiting_.erase(ready);
  return drop_if_unwanted(job->request(), now) ? nullptr : std::move(job);
}

void ReplayFunction::drop_unwanted(rpc::TimePoint now) {
  PlainFunction::drop_unwanted(now);
  for (const auto& job : waiting_) {
    if (!drop_if_unwanted(job->request(), now) && job->due() <= now) {
      const rpc::Error error = table_->timeout_error(*side_);
      job->reject(job->moves_on() ? rpc::Error(rpc::ErrorKind::kMoved, error.what()) : error);
    }
  }
  std::erase_if(waiting_, [](const auto& job) { return job->request().answered(); });
  due_ = rpc::kNever;
  for (const auto& job : waiting_) due_ = std::min(due_, job->due());
}

void ReplayFunction::fail_all(const rpc::Error& error) {
  PlainFunction::fail_all(error);
  stopped_ = error;
  for (const auto& job : std::exchange(waiting_, {})) job->reject(error);
}

std::size_t ReplayFunction::queued() const { return PlainFunction::queued() + waiting_.size(); }

FunctionStats ReplayFunction::stats() const {
  FunctionStats stats = PlainFunction::stats();
  if (side_ == ReplayTable::kSample) stats.replay = table_->stats();
  return stats;
}

}  // namespace oxcart
