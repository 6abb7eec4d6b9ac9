#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/rpc/node.h"
#include "oxcart/rpc/signal.h"
#include "serving/call_order.h"
#include "serving/function.h"

namespace oxcart {

/// The threads that run one function, or the methods of one actor. Its lock guards their queues.
/// An idle worker reads the peer's links itself, so a request reaches it with no wake-up.
class WorkerPool : public std::enable_shared_from_this<WorkerPool> {
 public:
  /// While it lives, this thread counts as the worker of `pool` that is waiting for it.
  class StandIn {
   public:
    explicit StandIn(const WorkerPool* pool);
    StandIn(const StandIn&) = delete;
    StandIn& operator=(const StandIn&) = delete;
    ~StandIn();

   private:
    const WorkerPool* outer_;
  };

  WorkerPool(std::shared_ptr<rpc::Node> node, const PoolOptions& options);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  std::size_t size() const { return workers_.size(); }
  bool works_for(const rpc::Node& node) const { return node_.get() == &node; }
  bool is_actor() const { return options_.is_actor; }
  void start(const std::vector<std::shared_ptr<Function>>& functions);
  /// Makes this thread the worker of a pool that borrows one, until the pool ends. It runs
  /// `interrupt` now and then while it is idle, and ends with what that throws.
  void work_here(rpc::Interrupt interrupt);

  /// Runs `push` under the lock, and has a worker look at the queues.
  template <typename Push>
  void enqueue(const Push& push) {
    {
      const std::scoped_lock lock(mutex_);
      push();
    }
    node_->notify_one(changed_);
  }
  /// For `push`. The functions of a pool share their callers' turns.
  FairShare::Ticket admit(const rpc::Request& request, std::int64_t rows) {
    return turns_.admit(request.caller_key(), request.priority(), rows);
  }
  /// For `push`. Null unless the pool is an actor's.
  CallOrder::Place place(const rpc::Request& request, CallOrder::Queue& queue,
                         std::optional<std::uint64_t> lane) {
    return is_actor() ? order_.add(request, queue, lane) : nullptr;
  }
  /// Runs `job` before any queued call, or fails it with `error` if the workers have ended.
  void retry(std::unique_ptr<Job> job, const rpc::Error& error);
  /// Drops the calls that are no longer wanted, which returns their credit.
  void on_abandoned(std::size_t count);
  void on_resumed();
  void on_departed(const void* caller_key);

  std::size_t queued(const Function& function) const;
  /// Whether the calling thread is this pool's only worker.
  bool is_only_worker() const;
  /// The pool that the calling thread works for, or null.
  static const WorkerPool* current();

  void drain();
  /// Lets go of `function` once its queue is empty. The workers end with the last function.
  void retire(const Function& function);
  bool has_ended() const;
  /// Fails the queued calls, and tells the workers to end.
  void stop(const rpc::Error& error);
  /// After `stop`. A worker whose handler is still running at `until` is left to end by itself.
  void join(rpc::TimePoint until);

 private:
  struct Member {
    std::shared_ptr<Function> function;
    bool retired = false;
  };

  struct Worker {
    std::thread thread;
    bool busy = false;  // It runs a handler, or waits for the turn that one holds.
  };

  void work(Worker& self, rpc::Interrupt interrupt);
  std::unique_ptr<Job> next_job(Worker& self, Turn& turn, rpc::Interrupt interrupt);
  void wait_for_change(std::uint32_t seen, rpc::TimePoint due, rpc::Interrupt interrupt);
  bool take_turn(Worker& self, Turn& turn);
  bool admit_bulky(Worker& self, Turn& turn, std::unique_lock<Mutex>& lock);
  void run(std::unique_ptr<Job> job, Turn turn, WorkerStages& stages);
  // These need the lock.
  std::unique_ptr<Job> take(rpc::TimePoint now);
  void drop_unwanted(rpc::TimePoint now);
  std::vector<Member> remove_retired();
  bool has_queued() const;
  rpc::TimePoint next_due() const;

  const std::shared_ptr<rpc::Node> node_;
  const PoolOptions options_;
  rpc::Signal changed_;
  bool batches_ = false;  // Set before the workers start.
  std::mutex turn_mutex_;

  mutable Mutex mutex_;
  std::condition_variable_any worker_ended_;
  std::vector<Member> members_;
  FairShare turns_;
  CallOrder order_;
  std::deque<std::unique_ptr<Job>> retries_;
  std::vector<Worker> workers_;
  std::size_t running_ = 0;
  bool has_resumed_ = false;      // Some flow has, since the sidings were last looked at.
  std::size_t abandonments_ = 0;  // Since the queues were last swept.
  bool stopped_ = false;
};

}  // namespace oxcart
