#include "runtime/dispatcher.h"

#include <fmt/format.h>

#include <cstdint>
#include <exception>
#include <utility>

#include "oxcart/base/scope_exit.h"
#include "oxcart/invocation.h"

namespace oxcart {
namespace {

thread_local bool runs_callbacks = false;
thread_local bool is_inside_callback = false;
thread_local const Dispatcher* callback_owner = nullptr;

// Marks this thread as being in a task of `run_on_executor`. They nest if a handler runs the host's
// loop.
class InExecutorTask {
 public:
  explicit InExecutorTask(const Dispatcher* owner)
      : owner_(owner), outer_(std::exchange(innermost, this)) {}
  InExecutorTask(const InExecutorTask&) = delete;
  InExecutorTask& operator=(const InExecutorTask&) = delete;
  ~InExecutorTask() { innermost = outer_; }

  static std::size_t count_for(const Dispatcher* owner) {
    std::size_t count = 0;
    for (const InExecutorTask* at = innermost; at != nullptr; at = at->outer_) {
      count += at->owner_ == owner ? 1 : 0;
    }
    return count;
  }

 private:
  static inline thread_local const InExecutorTask* innermost = nullptr;

  const Dispatcher* owner_;
  const InExecutorTask* outer_;
};

}  // namespace

// A callback from `defer` until it has run, or never can. It keeps the callback thread going.
class Dispatcher::PendingCallback {
 public:
  PendingCallback(std::shared_ptr<Dispatcher> owner, Task callback)
      : owner_(std::move(owner)), callback_(std::move(callback)) {
    const Lock lock(owner_->mutex_);
    // After a stop, the thread ends whenever it is idle.
    if (!owner_->callback_thread_ || (owner_->is_stopped_ && owner_->pending_callbacks_ == 0)) {
      owner_->callback_thread_ = std::make_shared<SerialExecutor>("oxcart-callback");
      owner_->callback_thread_->detach();
    }
    thread_ = owner_->callback_thread_.get();
    ++owner_->pending_callbacks_;
  }
  PendingCallback(const PendingCallback&) = delete;
  PendingCallback& operator=(const PendingCallback&) = delete;
  ~PendingCallback() {
    callback_ = nullptr;  // What it holds may use the peer as it goes.
    const Lock lock(owner_->mutex_);
    --owner_->pending_callbacks_;
    owner_->stop_thread_if_idle();
  }

  SerialExecutor& thread() const { return *thread_; }

  void run() {
    runs_callbacks = !owner_->has_executor();
    if (runs_callbacks) return run_callback(callback_, owner_.get());
    const auto hand_to_host = [this] {
      owner_->host_executor_([callback = std::move(callback_), owner = owner_] {
        run_callback(callback, owner.get());
      });
    };
    run_callback(hand_to_host, owner_.get());
  }

 private:
  const std::shared_ptr<Dispatcher> owner_;
  Task callback_;
  SerialExecutor* thread_;
};

Dispatcher::Task Dispatcher::defer(Task callback) {
  const auto pending = std::make_shared<PendingCallback>(shared_from_this(), std::move(callback));
  return pending->thread().defer([pending] { pending->run(); });
}

void Dispatcher::stop_thread_if_idle() {
  if (is_stopped_ && pending_callbacks_ == 0 && callback_thread_) callback_thread_->stop();
}

void Dispatcher::run_callback(const Task& callback, const Dispatcher* owner) {
  const ScopeExit restore(
      [was_inside = std::exchange(is_inside_callback, true), outer = callback_owner] {
        is_inside_callback = was_inside;
        callback_owner = outer;
      });
  if (owner != nullptr) callback_owner = owner;
  try {
    callback();
  } catch (...) {
    if (owner == nullptr || !owner->log_) return;
    owner->log_(LogLevel::kError, fmt::format("a callback threw: {}", current_error(true).what()));
  }
}

bool Dispatcher::run_on_executor(const Task& task) {
  enum class State : std::uint8_t { kQueued, kRunning, kDone, kWithdrawn };
  const auto state = std::make_shared<State>(State::kQueued);  // `mutex_` guards it.
  const auto advance = [self = shared_from_this(), state](State from, State to) {
    const Lock lock(self->mutex_);
    if (*state != from || (to == State::kRunning && self->is_stopped_)) return false;
    *state = to;
    if (to == State::kRunning) ++self->running_tasks_;
    if (from == State::kRunning) --self->running_tasks_;
    self->task_changed_.notify_all();
    return true;
  };
  // This withdraws the task if the executor drops its last copy.
  std::shared_ptr<void> unless_run(
      nullptr, [advance](void*) { advance(State::kQueued, State::kWithdrawn); });
  std::exception_ptr refusal;
  try {
    host_executor_([this, &task, advance, unless_run = std::move(unless_run)] {
      if (!advance(State::kQueued, State::kRunning)) return;
      const InExecutorTask inside(this);
      run_callback(task, this);
      advance(State::kRunning, State::kDone);
    });
  } catch (...) {
    refusal = std::current_exception();
  }

  Lock lock(mutex_);
  task_changed_.wait(lock, [&]() OXCART_REQUIRES(mutex_) {
    return *state == State::kQueued ? is_stopped_ || refusal : *state != State::kRunning;
  });
  if (*state == State::kDone) return true;
  *state = State::kWithdrawn;
  lock.unlock();
  if (refusal) std::rethrow_exception(refusal);
  return false;
}

void Dispatcher::warn(std::string_view message) const {
  if (log_) log_(LogLevel::kWarning, message);
}

void Dispatcher::stop() {
  const Lock lock(mutex_);
  is_stopped_ = true;
  stop_thread_if_idle();
  task_changed_.notify_all();
}

void Dispatcher::join() {
  Lock lock(mutex_);
  task_changed_.wait(lock, [this]() OXCART_REQUIRES(mutex_) {
    return running_tasks_ == InExecutorTask::count_for(this);
  });
  // The callback thread may be inside an executor that waits for the task which called this.
  if (is_in_executor_task()) return;
  const std::shared_ptr<SerialExecutor> thread = callback_thread_;
  lock.unlock();
  if (thread) thread->join();
}

bool Dispatcher::is_in_executor_task() const { return InExecutorTask::count_for(this) > 0; }

bool Dispatcher::is_callback_thread() { return runs_callbacks; }

bool Dispatcher::is_in_callback() { return is_inside_callback; }

bool Dispatcher::is_in_own_callback() const { return callback_owner == this; }

}  // namespace oxcart
