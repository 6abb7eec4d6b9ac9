#include "serving/worker_pool.h"

#include <cxxabi.h>
#include <pthread.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "oxcart/tree/detail/framework.h"
#include "serving/device_stage.h"
#include "serving/session_table.h"

namespace oxcart {
namespace {

// Before a handler that took longer than this, the links are handed to the I/O thread at once.
constexpr rpc::Duration kSlowHandler = std::chrono::microseconds(500);

constexpr rpc::Duration kInterruptIdleWorkerEvery = std::chrono::milliseconds(50);

// A full queue is swept so seldom that a flood of refusals spends little of its time on that.
constexpr rpc::Duration kSweepPausePerCall = std::chrono::microseconds(1);

thread_local const WorkerPool* current_pool = nullptr;

}  // namespace

WorkerPool::WorkerScope::WorkerScope(const WorkerPool* pool)
    : outer_(std::exchange(current_pool, pool)) {}

WorkerPool::WorkerScope::~WorkerScope() { current_pool = outer_; }

WorkerPool::WorkerPool(std::shared_ptr<rpc::Node> node, const PoolOptions& options)
    : node_(std::move(node)), options_(options), workers_(options.workers) {}

WorkerPool::~WorkerPool() {
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.detach();
  }
}

void WorkerPool::start(const std::vector<std::shared_ptr<Function>>& functions) {
  const Lock lock(mutex());
  for (const auto& function : functions) {
    members_.push_back({function});
    batches_ |= function->options().batch.has_value();
    has_sessions_ |= function->sessions() != nullptr;
  }
  for (Worker& worker : workers_) {
    if (!options_.borrows_thread) {
      worker.thread = std::thread([self = shared_from_this(), &worker] {
        current_pool = self.get();
        pthread_setname_np(pthread_self(), "oxcart-worker");
        Framework::current().start_worker();
        self->work(worker, nullptr);
      });
    }
    ++running_;
  }
}

void WorkerPool::work_here(rpc::Interrupt interrupt) {
  const WorkerScope worker(this);
  const GradientsOff restores_gradients;
  try {
    work(workers_.front(), interrupt);
  } catch (...) {
    Lock lock(mutex());
    --running_;
    const bool is_stopped = stopped_;
    lock.unlock();
    if (is_stopped) run_last_tasks();
    throw;
  }
}

void WorkerPool::work(Worker& self, rpc::Interrupt interrupt) {
  WorkerStages stages(&self - workers_.data());
  for (;;) {
    StartLock start_lock(start_mutex_, std::defer_lock);
    std::unique_ptr<Job> job = next_job(self, start_lock, interrupt);
    if (!job) break;
    run(std::move(job), std::move(start_lock), stages);
    self.job.store(nullptr, std::memory_order_relaxed);
  }
  node_->notify_all(changed_);
  worker_ended_.notify_all();
}

// Returns null when the worker should end.
std::unique_ptr<Job> WorkerPool::next_job(Worker& self, StartLock& start_lock,
                                          rpc::Interrupt interrupt) {
  // A batch should hold all that has arrived, and the last one's replies should leave.
  if (batches_) node_->poll();
  for (;;) {
    std::vector<Member> removed;  // Destroyed with no lock held, as their handlers may need one.
    if (workers_.size() > 1 && !lock_start(self, start_lock)) return nullptr;
    const std::uint32_t seen = changed_.epoch();
    Lock lock(mutex());
    if (has_tasks_.load()) {
      self.busy = true;
      // Under the lock, so that whoever has posted one under it has let go of what the task holds.
      std::vector<std::function<void()>> tasks = take_tasks();
      lock.unlock();
      if (start_lock) start_lock.unlock();
      Framework::current().before_handler();
      for (std::function<void()>& task : tasks) std::exchange(task, nullptr)();
      continue;
    }
    if (batches_) {
      if (auto [function, call] = take_bulky(); call.request) {
        self.busy = true;
        lock.unlock();
        if (start_lock) start_lock.unlock();
        node_->step_away();
        function->admit_bulky(std::move(call));
        continue;
      }
    }
    std::unique_ptr<Job> job = take(rpc::Clock::now());
    self.busy = job != nullptr;
    if (job) {
      self.job.store(job.get(), std::memory_order_relaxed);
      const bool work_for_others = workers_.size() > 1 && has_queued();
      lock.unlock();
      if (work_for_others) node_->notify_one(changed_);
      return job;
    }
    if (start_lock) start_lock.unlock();
    if (abandonments_ > 0) {
      drop_unwanted(rpc::Clock::now());
      continue;  // Calls may have been held behind those.
    }
    removed = remove_retired();
    if (members_.empty() && leave()) return nullptr;
    const rpc::TimePoint due = next_due();
    lock.unlock();
    if (removed.empty() && !has_tasks_.load()) wait_for_change(seen, due, interrupt);
  }
}

void WorkerPool::wait_for_change(std::uint32_t seen, rpc::TimePoint due, rpc::Interrupt interrupt) {
  if (interrupt == nullptr) return node_->wait(changed_, seen, due);
  node_->wait(changed_, seen, std::min(due, rpc::Clock::now() + kInterruptIdleWorkerEvery));
  if (changed_.epoch() == seen) interrupt();
}

// Returns false when the worker should end. A handler may keep the start lock for good, and `join`
// must not wait for a worker that is behind it.
bool WorkerPool::lock_start(Worker& self, StartLock& start_lock) {
  if (start_lock.try_lock()) return true;
  Lock lock(mutex());
  self.busy = !stopped_ || !leave();
  if (!self.busy) return false;
  lock.unlock();
  start_lock.lock();
  return true;
}

bool WorkerPool::leave() {
  const Lock lock(tasks_mutex_);
  if (running_ == 1 && !tasks_.empty()) return false;
  takes_tasks_ = --running_ > 0;
  return true;
}

void WorkerPool::post(std::function<void()> task) {
  Lock lock(tasks_mutex_);
  if (!takes_tasks_) return;
  tasks_.push_back(std::move(task));
  has_tasks_ = true;
  lock.unlock();
  wake();
}

void WorkerPool::run_last_tasks() {
  Lock lock(tasks_mutex_);
  takes_tasks_ = false;
  lock.unlock();
  const GradientsOff no_gradients;
  for (std::function<void()>& task : take_tasks()) std::exchange(task, nullptr)();
}

std::vector<std::function<void()>> WorkerPool::take_tasks() {
  const Lock lock(tasks_mutex_);
  has_tasks_ = false;
  return std::exchange(tasks_, {});
}

std::pair<std::shared_ptr<Function>, Arrival> WorkerPool::take_bulky() {
  for (const Member& member : members_) {
    if (Arrival call = member.function->take_bulky(); call.request)
      return {member.function, std::move(call)};
  }
  return {};
}

void WorkerPool::run(std::unique_ptr<Job> job, StartLock start_lock, WorkerStages& stages) {
  const std::shared_ptr<Function> function = job->function().shared_from_this();
  if (start_lock && function->options().batch)
    start_lock.unlock();  // Batches are assembled side by side.
  Framework::current().before_handler();
  if (!job->prepare(stages)) return;
  if (function->last_run_time() > kSlowHandler) node_->step_away();
  try {
    const Handler own = job->take_handler();
    (own ? own : function->handler())(std::move(job), std::move(start_lock));
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being ended, as Python does to one that wants the GIL during exit.
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // Destroying the job has failed its calls, and the worker carries on.
  }
}

std::unique_ptr<Job> WorkerPool::take(rpc::TimePoint now) {
  if (!retries_.empty()) {
    std::unique_ptr<Job> job = std::move(retries_.front());
    retries_.pop_front();
    return job;
  }
  if (std::exchange(has_resumed_, false)) {
    for (const Member& member : members_) member.function->requeue_resumed();
  }
  for (std::size_t i = 0; has_sessions_ && i < members_.size(); ++i) {
    if (SessionTable* const sessions = members_[i].function->sessions()) sessions->close_idle(now);
  }
  for (;;) {
    if (is_actor()) order_.advance();
    Function* first = nullptr;
    std::optional<Rank> first_rank;
    for (const Member& member : members_) {
      const std::optional<Rank> rank = member.function->ready_rank(now);
      if (rank && (!first_rank || rank < first_rank)) {
        first = member.function.get();
        first_rank = rank;
      }
    }
    if (first == nullptr) return nullptr;
    if (std::unique_ptr<Job> job = first->take(now)) return job;
  }
}

std::vector<WorkerPool::Member> WorkerPool::remove_retired() {
  const auto stays = [](const Member& member) OXCART_REQUIRES(pool_lock) {
    const Function& function = *member.function;
    return !member.retired || function.queued() > 0 || function.has_streams() ||
           (function.sessions() != nullptr && !function.sessions()->is_empty());
  };
  if (std::ranges::all_of(members_, stays)) return {};
  const auto retired = std::ranges::stable_partition(members_, stays);
  std::vector<Member> removed(std::make_move_iterator(retired.begin()),
                              std::make_move_iterator(retired.end()));
  members_.erase(retired.begin(), retired.end());
  return removed;
}

std::size_t WorkerPool::calls_waiting(const Function& function) {
  return function.queued() + (function.sessions() != nullptr ? function.sessions()->queued() : 0);
}

std::size_t WorkerPool::calls_waiting() const {
  std::size_t count = 0;
  for (const Member& member : members_) count += calls_waiting(*member.function);
  return count;
}

bool WorkerPool::has_room_within(std::size_t max_queued, Function& function, bool is_behind) {
  const Lock lock(mutex());
  std::size_t waiting = calls_waiting();
  if (waiting < max_queued) return true;
  // A caller that has frozen never says that its calls have expired, so they must be looked for.
  const rpc::TimePoint now = rpc::Clock::now();
  if (abandonments_ > 0 || now >= next_sweep_) {
    drop_unwanted(now);
    next_sweep_ = now + kSweepPausePerCall * static_cast<std::int64_t>(waiting);
    if (calls_waiting() < waiting) wake();  // Calls may have been held behind those.
    waiting = calls_waiting();
    if (waiting < max_queued) return true;
  }
  // The calls that are about to start do not wait, though no worker has taken them yet.
  const std::size_t free_workers = std::ranges::count_if(
      workers_, [](const Worker& worker) { return worker.job.load() == nullptr; });
  if (waiting - max_queued < function.could_start(free_workers, now)) return true;
  // Nor may a worker stay idle behind calls that it cannot start, such as unfilled batches.
  return free_workers > 0 && !is_behind && !function.has_streams() &&
         std::ranges::none_of(members_, [now](const Member& member) OXCART_REQUIRES(pool_lock) {
           return member.function->ready_rank(now).has_value();
         });
}

void WorkerPool::on_answering(const Job* job) {
  if (!options_.max_queued) return;
  for (Worker& worker : workers_) {
    const Job* expected = job;
    if (worker.job.compare_exchange_strong(expected, nullptr)) return;
  }
}

bool WorkerPool::has_queued() const {
  return !retries_.empty() ||
         std::ranges::any_of(members_, [](const Member& member) OXCART_REQUIRES(pool_lock) {
           return member.function->queued() > 0 || member.function->has_streams();
         });
}

rpc::TimePoint WorkerPool::next_due() const {
  rpc::TimePoint due = rpc::kNever;
  for (const Member& member : members_) {
    due = std::min(due, member.function->next_due());
    if (const SessionTable* sessions = member.function->sessions())
      due = std::min(due, sessions->next_due());
  }
  return due;
}

void WorkerPool::retry(std::unique_ptr<Job> job, const rpc::Error& error) {
  enqueue([&]() OXCART_REQUIRES(pool_lock) {
    if (running_ > 0 && !stopped_) retries_.emplace_front().swap(job);
  });
  if (job) job->fail(error);
}

// Every worker may be busy, so this thread sweeps the queues: at once if they are short, and
// otherwise seldom enough that cancelling all of a long queue takes linear time.
void WorkerPool::on_abandoned(std::size_t count) {
  constexpr std::size_t kCallsPerAbandonment = 256;
  Lock lock(mutex());
  const std::size_t queued = calls_waiting();
  abandonments_ += count;
  const bool has_work = has_queued();
  if (abandonments_ * kCallsPerAbandonment >= queued) drop_unwanted(rpc::Clock::now());
  lock.unlock();
  if (has_work || queued > 0) node_->notify_one(changed_);
}

void WorkerPool::on_resumed() {
  Lock lock(mutex());
  has_resumed_ = has_queued();
  if (!has_resumed_) return;
  lock.unlock();
  node_->notify_one(changed_);
}

void WorkerPool::on_departed(rpc::CallerLife caller) {
  if (!batches_ && !has_sessions_) return;
  enqueue([&]() OXCART_REQUIRES(pool_lock) {
    for (const Member& member : members_) {
      member.function->on_departed(caller.key);
      if (SessionTable* const sessions = member.function->sessions()) sessions->on_departed(caller);
    }
  });
}

void WorkerPool::drop_unwanted(rpc::TimePoint now) {
  abandonments_ = 0;
  for (const Member& member : members_) {
    if (SessionTable* const sessions = member.function->sessions()) sessions->drop_unwanted(now);
    member.function->drop_unwanted(now);
  }
}

std::size_t WorkerPool::queued(const Function& function) const {
  const Lock lock(mutex());
  return calls_waiting(function);
}

bool WorkerPool::is_only_worker() const { return current_pool == this && workers_.size() == 1; }

const WorkerPool* WorkerPool::current() { return current_pool; }

void WorkerPool::drain() {
  enqueue([this]() OXCART_REQUIRES(pool_lock) {
    for (const Member& member : members_) member.function->drain();
  });
}

void WorkerPool::retire(const Function& function) {
  enqueue([&]() OXCART_REQUIRES(pool_lock) {
    for (Member& member : members_) {
      if (member.function.get() != &function) continue;
      member.retired = true;
      member.function->drain();
      if (SessionTable* const sessions = function.sessions()) sessions->drain();
    }
  });
}

bool WorkerPool::has_ended() const {
  const Lock lock(mutex());
  return running_ == 0;
}

void WorkerPool::stop(const rpc::Error& error) {
  Lock lock(mutex());
  stopped_ = true;
  order_ = {};
  const std::vector<Member> members = std::exchange(members_, {});
  const std::deque<std::unique_ptr<Job>> retries = std::exchange(retries_, {});
  for (const Member& member : members) {
    if (SessionTable* const sessions = member.function->sessions()) sessions->fail_all(error);
    member.function->fail_all(error);
  }
  const bool has_workers = running_ > 0;
  lock.unlock();
  for (const auto& job : retries) job->fail(error);
  if (!has_workers && has_tasks_.load()) run_last_tasks();
  node_->notify_all(changed_);
}

void WorkerPool::join(rpc::TimePoint until) {
  Lock lock(mutex());
  const std::size_t own = current_pool == this ? 1 : 0;
  worker_ended_.wait_until(lock, until,
                           [this, own]() OXCART_REQUIRES(pool_lock) { return running_ <= own; });
  std::vector<std::thread> ending;
  for (Worker& worker : workers_) {
    if (!worker.busy && worker.thread.joinable() &&
        worker.thread.get_id() != std::this_thread::get_id()) {
      ending.push_back(std::move(worker.thread));
    }
  }
  lock.unlock();
  for (std::thread& thread : ending) thread.join();
}

}  // namespace oxcart
