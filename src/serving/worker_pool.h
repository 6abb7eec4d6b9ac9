#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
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
  class WorkerScope {
   public:
    explicit WorkerScope(const WorkerPool* pool);
    WorkerScope(const WorkerScope&) = delete;
    WorkerScope& operator=(const WorkerScope&) = delete;
    ~WorkerScope();

   private:
    const WorkerPool* outer_;
  };

  WorkerPool(std::shared_ptr<rpc::Node> node, const PoolOptions& options);
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;
  ~WorkerPool();

  std::size_t size() const { return workers_.size(); }
  bool works_for(const rpc::Node& node) const { return node_.get() == &node; }
  const std::string& peer_name() const { return node_->name(); }
  bool is_actor() const { return options_.is_actor; }
  std::optional<std::size_t> max_queued() const { return options_.max_queued; }
  void start(const std::vector<std::shared_ptr<Function>>& functions);
  /// Makes this thread the worker of a pool that borrows one, until the pool ends. It runs
  /// `interrupt` now and then while it is idle, and ends with what that throws.
  void work_here(rpc::Interrupt interrupt);

  /// Runs `push` under the lock, and has a worker look at the queues.
  template <typename Push>
  void enqueue(const Push& push) {
    {
      const Lock lock(mutex());
      push();
    }
    node_->notify_one(changed_);
  }
  /// Has a worker look at the queues. Any lock may be held.
  void wake() { node_->notify_one(changed_); }
  /// Has a worker run `task` with no lock held, before any job. Any lock may be held here. The
  /// workers run their tasks even after `stop`, and one that comes when they have ended is dropped.
  void post(std::function<void()> task);
  /// For a callback that runs under the lock.
  void assert_locked() const OXCART_ASSERT_CAPABILITY(pool_lock) { mutex_.assert_held(); }
  /// Ranks a call. The functions of a pool share one `FairShare`.
  FairShare::Ticket admit(const rpc::Request& request, std::int64_t rows)
      OXCART_REQUIRES(pool_lock) {
    return fair_share_.admit(request.caller_key(), request.priority(), rows);
  }
  /// Null unless the pool is an actor's, and is running.
  CallOrder::Place place(const rpc::Request& request, CallOrder::Queue& queue,
                         std::optional<std::uint64_t> lane) OXCART_REQUIRES(pool_lock) {
    return is_actor() && !stopped_ ? order_.add(request, queue, lane) : nullptr;
  }
  /// Whether `max_queued` lets in a call to `function`. `is_behind` says that the call would wait
  /// for an earlier one of its session.
  bool has_room_for(Function& function, bool is_behind = false) {
    return !options_.max_queued || has_room_within(*options_.max_queued, function, is_behind);
  }
  /// Comes before the answers of `job`, so that the callers' next calls find its worker free.
  void on_answering(const Job* job);
  /// Runs `job` before any queued call, or fails it with `error` if the workers have ended.
  void retry(std::unique_ptr<Job> job, const rpc::Error& error);
  /// Drops the calls that are no longer wanted, which returns their credit.
  void on_abandoned(std::size_t count);
  void on_resumed();
  void on_departed(rpc::CallerLife caller);

  std::size_t queued(const Function& function) const;
  /// Whether the calling thread is this pool's only worker.
  bool is_only_worker() const;
  /// The pool that the calling thread works for, or null.
  static const WorkerPool* current();

  void drain();
  /// Lets go of `function` once its calls and sessions have ended. The workers end with the last
  /// function.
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
    bool busy = false;  // It runs a handler, or waits for the start lock that one holds.
    std::atomic<const Job*> job{nullptr};  // What it runs, until that is answered.
  };

  Mutex& mutex() const OXCART_RETURN_CAPABILITY(pool_lock) { return mutex_; }

  void work(Worker& self, rpc::Interrupt interrupt);
  std::unique_ptr<Job> next_job(Worker& self, StartLock& start_lock, rpc::Interrupt interrupt);
  void wait_for_change(std::uint32_t seen, rpc::TimePoint due, rpc::Interrupt interrupt);
  bool lock_start(Worker& self, StartLock& start_lock);
  /// Returns the function and one of its large calls, or nulls.
  std::pair<std::shared_ptr<Function>, Arrival> take_bulky() OXCART_REQUIRES(pool_lock);
  std::vector<std::function<void()>> take_tasks();
  /// For a pool whose borrowed thread was interrupted before it stopped.
  void run_last_tasks();
  /// Returns false if the worker must stay, to run a task.
  bool leave() OXCART_REQUIRES(pool_lock);
  void run(std::unique_ptr<Job> job, StartLock start_lock, WorkerStages& stages);
  std::unique_ptr<Job> take(rpc::TimePoint now) OXCART_REQUIRES(pool_lock);
  void drop_unwanted(rpc::TimePoint now) OXCART_REQUIRES(pool_lock);
  bool has_room_within(std::size_t max_queued, Function& function, bool is_behind);
  std::vector<Member> remove_retired() OXCART_REQUIRES(pool_lock);
  static std::size_t calls_waiting(const Function& function) OXCART_REQUIRES(pool_lock);
  std::size_t calls_waiting() const OXCART_REQUIRES(pool_lock);
  /// Whether a call or a stream may need a worker.
  bool has_queued() const OXCART_REQUIRES(pool_lock);
  rpc::TimePoint next_due() const OXCART_REQUIRES(pool_lock);

  const std::shared_ptr<rpc::Node> node_;
  const PoolOptions options_;
  rpc::Signal changed_;
  bool batches_ = false;         // Set before the workers start.
  bool has_sessions_ = false;    // Likewise.
  std::vector<Worker> workers_;  // The lock guards its items, and its size never changes.
  Mutex start_mutex_;

  Mutex tasks_mutex_;  // No other lock is taken under it.
  std::vector<std::function<void()>> tasks_ OXCART_GUARDED_BY(tasks_mutex_);
  bool takes_tasks_ OXCART_GUARDED_BY(tasks_mutex_) = true;
  std::atomic<bool> has_tasks_{false};

  mutable Mutex mutex_;
  ConditionVariable worker_ended_;
  std::vector<Member> members_ OXCART_GUARDED_BY(pool_lock);
  FairShare fair_share_ OXCART_GUARDED_BY(pool_lock);
  CallOrder order_ OXCART_GUARDED_BY(pool_lock);
  std::deque<std::unique_ptr<Job>> retries_ OXCART_GUARDED_BY(pool_lock);
  std::size_t running_ OXCART_GUARDED_BY(pool_lock) = 0;
  bool has_resumed_ OXCART_GUARDED_BY(pool_lock) =
      false;  // A flow has resumed since the last look.
  std::size_t abandonments_ OXCART_GUARDED_BY(pool_lock) = 0;  // Since the queues were last swept.
  rpc::TimePoint next_sweep_ OXCART_GUARDED_BY(pool_lock);     // Of a queue that is full.
  bool stopped_ OXCART_GUARDED_BY(pool_lock) = false;
};

}  // namespace oxcart
