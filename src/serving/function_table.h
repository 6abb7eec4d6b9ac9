#pragma once

#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/rpc/name_map.h"
#include "oxcart/rpc/request.h"
#include "serving/function.h"
#include "serving/worker_pool.h"

namespace oxcart {

/// A peer's functions by name. It routes requests to them. Any thread may use it.
class FunctionTable final : public rpc::Service {
 public:
  /// Adds all of `functions`, which run on `pool`, or none.
  void add(const std::vector<std::shared_ptr<Function>>& functions,
           const std::shared_ptr<WorkerPool>& pool);
  void remove(std::string_view name);
  std::shared_ptr<Function> find(std::string_view name) const;
  std::map<std::string, FunctionStats> stats() const;
  /// What its functions tell of their jobs while the peer is traced.
  const std::shared_ptr<Recorder>& recorder() const { return recorder_; }

  void on_request(std::string_view function, std::unique_ptr<rpc::Request> request) override;
  void on_abandoned(std::size_t count) override;
  void on_resumed() override;
  void on_life_ended(rpc::CallerLife caller) override;

  void drain();
  /// Fails queued and later calls with `error`. Returns the pools, to be joined.
  std::vector<std::shared_ptr<WorkerPool>> stop(const rpc::Error& error);

 private:
  void wait_for_decoding() OXCART_REQUIRES(mutex_);
  rpc::Error no_such_function(std::string_view name) const OXCART_REQUIRES(mutex_);

  const std::shared_ptr<Recorder> recorder_ = std::make_shared<Recorder>();

  // Routing holds a lock rather than a reference, so a handler is never destroyed by a thread that
  // reads the links. A batched call is decoded on arrival, so it moves on to the shared lock, which
  // lets several readers in. Removing a function takes both.
  mutable Mutex mutex_;
  std::shared_mutex decoding_mutex_;
  rpc::NameMap<std::shared_ptr<Function>> functions_ OXCART_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<WorkerPool>> pools_ OXCART_GUARDED_BY(mutex_);
  std::optional<rpc::Error> stopped_ OXCART_GUARDED_BY(mutex_);
  std::map<std::string, FunctionStats> final_stats_
      OXCART_GUARDED_BY(mutex_);  // What a closed peer reports.
};

}  // namespace oxcart
