#include "oxcart/base/serial_executor.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <thread>
#include <utility>

#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"

namespace oxcart {

// What a task holds may use the executor as it is destroyed. So every function here that drops
// tasks moves them to variables that outlive its lock.
class SerialExecutor::Queue : public std::enable_shared_from_this<Queue> {
 public:
  struct Handlers {
    ErrorHandler on_error;
    Task on_alarm;
  };

  explicit Queue(std::string name) : name_(std::move(name)) {}

  template <typename Handler>
  void set(Handler Handlers::* which, Handler handler) {
    if (is_inherited()) return;
    const Lock lock(mutex_);
    if (!is_stopped_) std::swap(handlers_.*which, handler);
  }

  void start() {
    accept([] { return false; });
  }

  bool post(Task task) {
    return accept([&]() OXCART_REQUIRES(mutex_) {
      tasks_.push_back(std::move(task));
      return true;
    });
  }

  bool post_at(TimePoint time, Task task) {
    return accept([&]() OXCART_REQUIRES(mutex_) {
      timed_.emplace(time, std::move(task));
      return true;
    });
  }

  void alarm_by(TimePoint time) {
    accept([&]() OXCART_REQUIRES(mutex_) {
      return time < std::exchange(alarm_, std::min(alarm_, time));
    });
  }

  void stop(Task last, bool drops_tasks) {
    if (is_inherited()) return;
    std::deque<Task> tasks;
    std::multimap<TimePoint, Task> timed;
    Handlers handlers;
    const Lock lock(mutex_);
    if (drops_tasks) std::swap(tasks, tasks_);
    if (is_stopped_) return;
    if (last) {
      start_thread();
      tasks_.push_back(std::move(last));
    }
    is_stopped_ = true;
    std::swap(timed, timed_);
    alarm_ = kNever;
    if (!is_running_) std::swap(handlers, handlers_);
    has_work_.notify_one();
  }

  bool join(TimePoint until) {
    if (is_inherited()) return true;
    if (is_current()) return false;
    Lock lock(mutex_);
    if (!ended_.wait_until(lock, until,
                           [this]() OXCART_REQUIRES(mutex_) { return !is_running_; })) {
      return false;
    }
    std::thread thread = std::move(thread_);
    lock.unlock();
    if (thread.joinable()) thread.join();
    return true;
  }

  /// Does what the executor's destructor promises.
  void close() {
    if (is_inherited()) {
      // A child can neither join the parent's thread nor destroy its handle, so this stays.
      keep_alive_ = shared_from_this();
      return;
    }
    stop(nullptr, false);
    if (!is_detached.load() && join(kNever)) return;
    const Lock lock(mutex_);
    if (thread_.joinable()) thread_.detach();
  }

  bool is_current() const { return current == this; }

  std::atomic<bool> is_detached{false};

 private:
  bool is_inherited() const { return generation_ != fork_generation(); }

  /// Unless stopped, runs `add`, which returns whether the thread has to look at the queue again.
  template <typename Add>
  bool accept(const Add& add) {
    if (is_inherited()) return false;
    const Lock lock(mutex_);
    if (is_stopped_) return false;
    start_thread();
    if (std::invoke(add)) has_work_.notify_one();
    return true;
  }

  void start_thread() OXCART_REQUIRES(mutex_) {
    if (is_running_) return;
    thread_ = std::thread([self = shared_from_this()] { self->run(); });
    is_running_ = true;
  }

  void run() {
    pthread_setname_np(pthread_self(), name_.substr(0, 15).c_str());
    current = this;
    while (const Task task = next()) {
      try {
        task();
      } catch (const std::exception& error) {
        Lock lock(mutex_);
        const ErrorHandler on_error = handlers_.on_error;
        lock.unlock();
        if (!on_error) throw;
        on_error(error);
      }
    }
    Lock lock(mutex_);
    Handlers handlers = std::exchange(handlers_, {});
    lock.unlock();
    handlers = {};
    lock.lock();
    is_running_ = false;
    ended_.notify_all();
  }

  /// Empty when it is time to end.
  Task next() {
    Lock lock(mutex_);
    while (true) {
      const TimePoint due = next_due();
      if (due != kNever && due <= Clock::now()) {
        if (due != alarm_) return std::move(timed_.extract(timed_.begin()).mapped());
        alarm_ = kNever;
        if (handlers_.on_alarm) return handlers_.on_alarm;
      } else if (!tasks_.empty()) {
        Task task = std::exchange(tasks_.front(), nullptr);
        tasks_.pop_front();
        return task;
      } else if (is_stopped_) {
        return nullptr;
      } else {
        has_work_.wait_until(lock, due, [&]() OXCART_REQUIRES(mutex_) {
          return is_stopped_ || !tasks_.empty() || next_due() != due;
        });
      }
    }
  }

  TimePoint next_due() const OXCART_REQUIRES(mutex_) {
    return timed_.empty() ? alarm_ : std::min(alarm_, timed_.begin()->first);
  }

  static inline thread_local const Queue* current = nullptr;

  const std::string name_;
  const std::uint32_t generation_ = fork_generation();
  std::shared_ptr<Queue> keep_alive_;

  Mutex mutex_;
  ConditionVariable has_work_;
  ConditionVariable ended_;
  std::deque<Task> tasks_ OXCART_GUARDED_BY(mutex_);
  std::multimap<TimePoint, Task> timed_ OXCART_GUARDED_BY(mutex_);
  TimePoint alarm_ OXCART_GUARDED_BY(mutex_) = kNever;
  Handlers handlers_ OXCART_GUARDED_BY(mutex_);
  bool is_stopped_ OXCART_GUARDED_BY(mutex_) = false;
  bool is_running_ OXCART_GUARDED_BY(mutex_) = false;
  std::thread thread_ OXCART_GUARDED_BY(mutex_);
};

SerialExecutor::SerialExecutor(std::string thread_name)
    : queue_(std::make_shared<Queue>(std::move(thread_name))) {}

SerialExecutor::~SerialExecutor() { queue_->close(); }

// A task may destroy the executor before the call that posted it has returned, and dropping a task
// may too. So each call holds a reference to the queue.

void SerialExecutor::on_error(ErrorHandler handler) {
  std::shared_ptr(queue_)->set(&Queue::Handlers::on_error, std::move(handler));
}

void SerialExecutor::on_alarm(Task task) {
  std::shared_ptr(queue_)->set(&Queue::Handlers::on_alarm, std::move(task));
}

void SerialExecutor::start() { queue_->start(); }

bool SerialExecutor::post(Task task) { return std::shared_ptr(queue_)->post(std::move(task)); }

bool SerialExecutor::post_at(TimePoint time, Task task) {
  return std::shared_ptr(queue_)->post_at(time, std::move(task));
}

void SerialExecutor::alarm_by(TimePoint time) { std::shared_ptr(queue_)->alarm_by(time); }

SerialExecutor::Task SerialExecutor::defer(Task task) {
  queue_->start();
  return [queue = queue_, task = std::move(task)]() mutable {
    if (task) std::shared_ptr(queue)->post(std::exchange(task, nullptr));
  };
}

void SerialExecutor::stop(Task last) { std::shared_ptr(queue_)->stop(std::move(last), false); }

void SerialExecutor::cancel() { std::shared_ptr(queue_)->stop(nullptr, true); }

bool SerialExecutor::join(TimePoint until) { return std::shared_ptr(queue_)->join(until); }

void SerialExecutor::detach() { queue_->is_detached = true; }

bool SerialExecutor::is_current() const { return queue_->is_current(); }

}  // namespace oxcart
