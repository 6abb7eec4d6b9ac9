#include "functions/function.h"

#include <fmt/format.h>

#include <utility>

#include "functions/worker_pool.h"

namespace oxcart {

Function::Function(Definition definition, std::shared_ptr<WorkerPool> pool, const PeerOptions& peer)
    : definition_(std::move(definition)),
      pool_(std::move(pool)),
      rules_{peer.max_depth, peer.max_leaves, peer.allow_pickle},
      max_message_bytes_(peer.limits.max_message_bytes) {}

void Function::check_can_wait() const {
  if (pool_->is_only_worker() || options().runs_on == pthread_self()) {
    throw rpc::Error(rpc::ErrorKind::kOther,
                     fmt::format("waiting for '{}' here would deadlock: this thread is its only "
                                 "worker. Give it more workers, or await it in an async handler",
                                 name()));
  }
}

void Function::reject(rpc::Request& request, const rpc::Error& error) {
  if (request.answered()) return;
  meter_.count_error();
  request.fail(error);
}

FunctionStats Function::stats() const {
  FunctionStats stats = meter_.stats();
  stats.queued = pool_->queued(*this);
  return stats;
}

}  // namespace oxcart
