#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "inspect/recorder.h"
#include "oxcart/base/mutex.h"
#include "oxcart/batching/fair_share.h"
#include "oxcart/definition.h"
#include "oxcart/detail/tree_future.h"
#include "oxcart/options.h"
#include "oxcart/rpc/request.h"
#include "oxcart/stats.h"
#include "runtime/error_log.h"
#include "serving/arrival.h"
#include "serving/meter.h"

namespace oxcart {

class Function;
class SessionTable;
class WorkerPool;
class WorkerStages;

/// In annotations, this stands for the mutex of whichever `WorkerPool` is at hand, since Clang
/// cannot tell that a function's pool is the one that calls it. It is never defined.
extern Mutex pool_lock;

/// What a function gets from its peer.
struct FunctionHost {
  const PeerOptions& options;
  std::shared_ptr<WorkerPool> pool;
  std::shared_ptr<Recorder> recorder;
  std::shared_ptr<ErrorLog> error_log;
};

/// An invocation as a worker takes it from the queue.
class Job : public Invocation {
 public:
  virtual Function& function() const = 0;
  /// Makes the arguments, with no lock held. Returns false if that has ended all its calls.
  virtual bool prepare(WorkerStages& stages) = 0;
  /// What runs it, if that is not its function's handler. It is asked once.
  virtual Handler take_handler() { return nullptr; }
};

/// A defined function and the calls that wait for it.
class Function : public std::enable_shared_from_this<Function>, public CallOrder::Queue {
 public:
  Function(Definition definition, const FunctionHost& host);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  virtual ~Function();

  const std::string& name() const { return definition_.name; }
  const Handler& handler() const { return definition_.handler; }
  const FunctionOptions& options() const { return definition_.options; }
  WorkerPool& pool() const { return *pool_; }
  const DecodeRules& rules() const { return rules_; }
  std::uint64_t max_message_bytes() const { return max_message_bytes_; }
  /// Null unless it has a `State`.
  SessionTable* sessions() const { return sessions_.get(); }
  /// The GPU that keeps its state, if it has one.
  std::optional<ArrayDevice> state_device() const;

  /// Throws if the calling thread is the only one that could run this function.
  void check_can_wait() const;

  /// For a thread that reads the links. Several may call it at once if the function is batched.
  void receive(std::unique_ptr<rpc::Request> request);
  /// Queues a call. A worker may do so too, for one that has waited in its session.
  virtual void accept(Arrival call) = 0;
  /// Keeps a call's place among an actor's, until it is accepted.
  CallOrder::Place take_place(const rpc::Request& request);
  /// For a worker. Decodes a large request that `accept` has put off, since a long decoding on the
  /// thread that reads the links would stop heartbeats.
  virtual void admit_bulky(Arrival /*call*/) {}

  // The queue.

  /// A call for `admit_bulky`, or an empty one. It still counts as queued.
  virtual Arrival take_bulky() OXCART_REQUIRES(pool_lock) { return {}; }
  /// Puts the calls of flows that have resumed back in the queue.
  virtual void requeue_resumed() OXCART_REQUIRES(pool_lock) = 0;
  /// The rank of the first call in the job that `take` would give.
  virtual std::optional<Rank> ready_rank(rpc::TimePoint now) const OXCART_REQUIRES(pool_lock) = 0;
  /// When a job becomes ready if nothing else arrives.
  virtual rpc::TimePoint next_due() const OXCART_REQUIRES(pool_lock) { return rpc::kNever; }
  /// Null if the calls that were ready are no longer wanted, or paused.
  virtual std::unique_ptr<Job> take(rpc::TimePoint now) OXCART_REQUIRES(pool_lock) = 0;
  virtual void drop_unwanted(rpc::TimePoint now) OXCART_REQUIRES(pool_lock) = 0;
  virtual void fail_all(const rpc::Error& error) OXCART_REQUIRES(pool_lock) = 0;
  virtual void on_departed(const void* /*caller_key*/) OXCART_REQUIRES(pool_lock) {}
  /// From now on no call waits for others to join it.
  virtual void drain() OXCART_REQUIRES(pool_lock) {}
  virtual std::size_t queued() const OXCART_REQUIRES(pool_lock) = 0;
  /// How many calls could start now, while so many of the pool's workers are free.
  virtual std::size_t could_start(std::size_t free_workers, rpc::TimePoint /*now*/)
      OXCART_REQUIRES(pool_lock) {
    return free_workers;
  }
  /// Whether a stream has started, and will need a worker again.
  virtual bool has_streams() const OXCART_REQUIRES(pool_lock) { return false; }

  /// See `WorkerPool::post`. The function lives until the task has run.
  void post(std::function<void()> task);
  /// For such a task. `on_close` may be null, and what it throws is logged.
  void run_on_close(const OnClose& on_close, const std::vector<std::int64_t>& slots,
                    EndReason reason);

  Meter& meter() { return meter_; }
  Recorder& recorder() const { return *recorder_; }

  // The ends of a request. Each counts it, and leaves one that is answered alone.

  /// Returns false if the result was past the link's limit.
  bool reply(rpc::Request& request, const rpc::Payload& result, rpc::TimePoint now);
  /// Logs the handler's error, if the caller has given up.
  void reject(rpc::Request& request, const rpc::Error& error);
  /// Rejects a call for which the pool has no room.
  void refuse_as_full(rpc::Request& request);
  /// Returns whether the request has been answered, now or before.
  bool drop_if_unwanted(rpc::Request& request, rpc::TimePoint now);

  virtual FunctionStats stats() const;
  rpc::Duration last_run_time() const { return meter_.last_run_time(); }

 private:
  bool takes(rpc::CallMode mode) const;
  rpc::Error refusal_of(rpc::CallMode mode) const;
  bool count_if_unwanted(const rpc::Request& request, rpc::TimePoint now);

  const Definition definition_;
  const std::shared_ptr<WorkerPool> pool_;
  const DecodeRules rules_;
  const std::uint64_t max_message_bytes_;
  const std::shared_ptr<Recorder> recorder_;
  const std::shared_ptr<ErrorLog> error_log_;
  Meter meter_;
  const std::unique_ptr<SessionTable> sessions_;
};

}  // namespace oxcart
