#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "inspect/recorder.h"
#include "oxcart/batching/fair_share.h"
#include "oxcart/definition.h"
#include "oxcart/detail/tree_future.h"
#include "oxcart/peer.h"
#include "oxcart/rpc/request.h"
#include "oxcart/stats.h"
#include "runtime/error_log.h"
#include "serving/meter.h"

namespace oxcart {

class WorkerPool;
class WorkerStages;

/// An invocation as a worker takes it from the queue.
class Job : public Invocation {
 public:
  virtual Function& function() const = 0;
  /// Makes the arguments, with no lock held. Returns false if that has ended all its calls.
  virtual bool prepare(WorkerStages& stages) = 0;
};

/// A defined function and the calls that wait for it.
class Function : public std::enable_shared_from_this<Function> {
 public:
  Function(Definition definition, std::shared_ptr<WorkerPool> pool, const PeerOptions& peer);
  virtual ~Function() = default;

  const std::string& name() const { return definition_.name; }
  const Handler& handler() const { return definition_.handler; }
  const FunctionOptions& options() const { return definition_.options; }
  WorkerPool& pool() const { return *pool_; }
  const DecodeRules& rules() const { return rules_; }
  std::uint64_t max_message_bytes() const { return max_message_bytes_; }

  /// Throws if the calling thread is the only one that could run this function.
  void check_can_wait() const;

  /// For the thread that reads the links.
  virtual void accept(std::unique_ptr<rpc::Request> request) = 0;
  /// For a worker: what `accept` has put off, since a long decoding there would stop heartbeats.
  virtual void admit_bulky(std::unique_ptr<rpc::Request> /*request*/) {}

  // The queue. These need the pool's lock.

  /// A request for `admit_bulky`, or null. It still counts as queued.
  virtual std::unique_ptr<rpc::Request> take_bulky() { return nullptr; }
  /// Puts the calls of flows that have resumed back in the queue.
  virtual void requeue_resumed() = 0;
  /// That of the first call of the job that `take` would give.
  virtual std::optional<Rank> ready_rank(rpc::TimePoint now) const = 0;
  /// When a job becomes ready if nothing else arrives.
  virtual rpc::TimePoint next_due() const { return rpc::kNever; }
  /// Null if the calls that were ready are no longer wanted, or paused.
  virtual std::unique_ptr<Job> take(rpc::TimePoint now) = 0;
  virtual void drop_unwanted(rpc::TimePoint now) = 0;
  virtual void fail_all(const rpc::Error& error) = 0;
  virtual void on_departed(const void* /*caller_key*/) {}
  /// From now on no call waits for others to join it.
  virtual void drain() {}
  virtual std::size_t queued() const = 0;

  Meter& meter() { return meter_; }
  /// It must be given a recorder and a log before it accepts a call.
  void set_recorder(std::shared_ptr<Recorder> recorder) { recorder_ = std::move(recorder); }
  Recorder& recorder() const { return *recorder_; }
  void set_error_log(std::shared_ptr<ErrorLog> log) { error_log_ = std::move(log); }

  // The three ends of a request. Each counts it, and leaves one that is answered alone.

  void reply(rpc::Request& request, const rpc::Payload& result, rpc::TimePoint now);
  /// Logs the handler's error, if the caller has given up.
  void reject(rpc::Request& request, const rpc::Error& error);
  /// Returns whether the request has been answered, now or before.
  bool drop_if_unwanted(rpc::Request& request, rpc::TimePoint now);

  FunctionStats stats() const;
  rpc::Duration last_run_time() const { return meter_.last_run_time(); }

 private:
  bool count_if_unwanted(const rpc::Request& request, rpc::TimePoint now);

  const Definition definition_;
  const std::shared_ptr<WorkerPool> pool_;
  const DecodeRules rules_;
  const std::uint64_t max_message_bytes_;

  Meter meter_;
  std::shared_ptr<Recorder> recorder_;
  std::shared_ptr<ErrorLog> error_log_;
};

std::shared_ptr<Function> make_plain_function(Definition definition,
                                              std::shared_ptr<WorkerPool> pool,
                                              const PeerOptions& peer);

}  // namespace oxcart
