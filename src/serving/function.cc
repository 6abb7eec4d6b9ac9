#include "serving/function.h"

#include <fmt/format.h>

#include <utility>

#include "serving/worker_pool.h"

namespace oxcart {

Function::Function(Definition definition, const FunctionHost& host)
    : definition_(std::move(definition)),
      pool_(host.pool),
      rules_{host.options.max_depth, host.options.max_leaves, host.options.allow_pickle},
      max_message_bytes_(host.options.limits.max_message_bytes),
      recorder_(host.recorder),
      error_log_(host.error_log) {}

void Function::check_can_wait() const {
  if (pool_->is_only_worker() || options().runs_on == pthread_self()) {
    throw rpc::Error(rpc::ErrorKind::kOther,
                     fmt::format("waiting for '{}' here would deadlock: this thread is its only "
                                 "worker. Give it more workers, or await it in an async handler",
                                 name()));
  }
}

void Function::reply(rpc::Request& request, const rpc::Payload& result, rpc::TimePoint now) {
  if (request.answered()) return;
  count_if_unwanted(request, now);
  request.reply(result, now);
}

void Function::reject(rpc::Request& request, const rpc::Error& error) {
  using enum rpc::ErrorKind;
  if (request.answered()) return;
  const rpc::TimePoint now = rpc::Clock::now();
  if (!count_if_unwanted(request, now)) {
    meter_.count_error(error.may_have_run());
  } else if (error.kind() == kRemote || error.kind() == kEncode || error.kind() == kBatch) {
    // The other kinds only restate that the caller has given up.
    meter_.count_error(error.may_have_run());
    error_log_->log_late(name(), request.caller(), error, now);
  }
  request.fail(error);
}

bool Function::drop_if_unwanted(rpc::Request& request, rpc::TimePoint now) {
  if (!request.answered() && count_if_unwanted(request, now)) request.drop();
  return request.answered();
}

bool Function::count_if_unwanted(const rpc::Request& request, rpc::TimePoint now) {
  const rpc::Request::Status status = request.status(now);
  if (status == rpc::Request::Status::kWanted) return false;
  meter_.count_unwanted(status);
  return true;
}

FunctionStats Function::stats() const {
  FunctionStats stats = meter_.stats();
  stats.queued = pool_->queued(*this);
  return stats;
}

}  // namespace oxcart
