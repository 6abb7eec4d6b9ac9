#include "runtime/dispatcher.h"

#include <fmt/format.h>
#include <pthread.h>
#include "oxcart/base/scope_exit.h"

#include <utility>

#include "oxcart/invocation.h"

namespace oxcart {
namespace {

thread_local bool runs_callbacks = false;
thread_local bool is_inside_callback = false;
thread_local const Dispatcher* callback_owner = nullptr;

// The errands that this thread is in. They nest if a handler runs the host's loop.
class OnErrand {
 public:
  explicit OnErrand(const Dispatcher* owner)
      : owner_(owner), outer_(std::exchange(innermost, this)) {}
  OnErrand(const OnErrand&) = delete;
  OnErrand& operator=(const OnErrand&) = delete;
  ~OnErrand() { innermost = outer_; }

  static std::size_t count_for(const Dispatcher* owner) {
    std::size_t count = 0;
    for (const OnErrand* at = innermost; at != nullptr; at = at->outer_) {
      count += at->owner_ == owner ? 1 : 0;
    }
    return count;
  }

 private:
  static inline thread_local const OnErrand* innermost = nullptr;

  const Dispatcher* owner_;
  const OnErrand* outer_;
};

}  // namespace

// Keeps the thread going until its callback has been queued, or never can be.
class Dispatcher::Ticket {
 public:
  Ticket(std::shared_ptr<Dispatcher> owner, Task callback)
      : owner_(std::move(owner)), callback_(std::move(callback)) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() { redeem(nullptr); }

  void queue() { redeem(std::exchange(callback_, nullptr)); }

 private:
  void redeem(Task callback) {
    const std::shared_ptr<Dispatcher> owner = std::move(owner_);
    if (!owner) return;
    const std::scoped_lock lock(owner->mutex_);
    --owner->tickets_;
    if (callback) owner->callbacks_.push_back(std::move(callback));
    owner->has_work_.notify_one();
  }

  std::shared_ptr<Dispatcher> owner_;
  Task callback_;
};

// A task that a worker waits for. `mutex_` guards it.
struct Dispatcher::Errand {
  enum class State : std::uint8_t { kQueued, kRunning, kDone, kWithdrawn };
  State state = State::kQueued;
};

Dispatcher::~Dispatcher() {
  if (thread_.joinable()) thread_.detach();
}

Dispatcher::Task Dispatcher::defer(Task callback) {
  std::unique_lock lock(mutex_);
  if (!is_working_) {
    if (thread_.joinable()) thread_.detach();  // It has ended, after `stop`.
    thread_ = std::thread([self = shared_from_this()] { self->work(); });
    is_working_ = true;
  }
  ++tickets_;
  lock.unlock();
  return [ticket = std::make_shared<Ticket>(shared_from_this(), std::move(callback))] {
    ticket->queue();
  };
}

void Dispatcher::work() {
  pthread_setname_np(pthread_self(), "oxcart-callback");
  runs_callbacks = !executor_;
  std::unique_lock lock(mutex_);
  for (;;) {
    has_work_.wait(lock, [this] { return !callbacks_.empty() || (is_stopped_ && tickets_ == 0); });
    if (callbacks_.empty()) break;
    Task callback = std::move(callbacks_.front());
    callbacks_.pop_front();
    lock.unlock();
    if (executor_) {
      run_callback(
          [&] {
            executor_([callback = std::move(callback), self = shared_from_this()] {
              run_callback(callback, self.get());
            });
          },
          this);
    } else {
      run_callback(callback, this);
    }
    callback = nullptr;  // What it holds may use the peer as it goes.
    lock.lock();
  }
  is_working_ = false;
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
  using State = Errand::State;
  const auto errand = std::make_shared<Errand>();
  const auto advance = [self = shared_from_this(), errand](State from, State to) {
    const std::scoped_lock lock(self->mutex_);
    if (errand->state != from || (to == State::kRunning && self->is_stopped_)) return false;
    errand->state = to;
    if (to == State::kRunning) ++self->running_errands_;
    if (from == State::kRunning) --self->running_errands_;
    self->errand_changed_.notify_all();
    return true;
  };
  // It goes with the last copy of the posted task.
  std::shared_ptr<void> unless_run(
      nullptr, [advance](void*) { advance(State::kQueued, State::kWithdrawn); });
  std::exception_ptr refusal;
  try {
    executor_([this, &task, advance, unless_run = std::move(unless_run)] {
      if (!advance(State::kQueued, State::kRunning)) return;
      const OnErrand inside(this);
      run_callback(task, this);
      advance(State::kRunning, State::kDone);
    });
  } catch (...) {
    refusal = std::current_exception();
  }

  std::unique_lock lock(mutex_);
  errand_changed_.wait(lock, [&] {
    return errand->state == State::kQueued ? is_stopped_ || refusal
                                           : errand->state != State::kRunning;
  });
  if (errand->state == State::kDone) return true;
  errand->state = State::kWithdrawn;
  lock.unlock();
  if (refusal) std::rethrow_exception(refusal);
  return false;
}

void Dispatcher::warn(std::string_view message) const {
  if (log_) log_(LogLevel::kWarning, message);
}

void Dispatcher::stop() {
  const std::scoped_lock lock(mutex_);
  is_stopped_ = true;
  has_work_.notify_one();
  errand_changed_.notify_all();
}

void Dispatcher::join() {
  std::unique_lock lock(mutex_);
  errand_changed_.wait(lock, [this] { return running_errands_ == OnErrand::count_for(this); });
  // The thread may be inside an executor that waits for the errand which called this.
  if (is_on_errand() || thread_.get_id() == std::this_thread::get_id()) return;
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) thread.join();
}

bool Dispatcher::is_on_errand() const { return OnErrand::count_for(this) > 0; }

bool Dispatcher::is_callback_thread() { return runs_callbacks; }

bool Dispatcher::is_in_callback() { return is_inside_callback; }

bool Dispatcher::is_in_own_callback() const { return callback_owner == this; }

}  // namespace oxcart
