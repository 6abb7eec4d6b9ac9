#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "oxcart/base/mutex.h"
#include "oxcart/base/serial_executor.h"
#include "oxcart/options.h"
#include "runtime/coroutines.h"

namespace oxcart {

/// Runs the host program's code where it may block and use the peer: on the host's executor, or on
/// a thread that starts with the first callback. The host's executor is never called by a thread
/// that reads the links, so it may block too. Any thread may use this.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  using Task = std::function<void()>;

  Dispatcher(Executor host_executor, rpc::LogSink log)
      : host_executor_(std::move(host_executor)), log_(std::move(log)) {}

  /// Returns a function that queues `callback`, and that neither blocks nor throws.
  Task defer(Task callback);
  /// Runs `callback` here, and catches what it throws. `owner` logs that, unless it is null.
  static void run_callback(const Task& callback, const Dispatcher* owner);

  Coroutines& coroutines() const { return *coroutines_; }

  bool has_executor() const { return static_cast<bool>(host_executor_); }
  /// Runs `task` on the host's executor, and waits for its end. Returns false, and never runs it,
  /// if the executor drops it or `stop` comes first. Throws what the executor throws.
  bool run_on_executor(const Task& task);

  void warn(std::string_view message) const;

  /// The callbacks that were deferred still run.
  void stop();
  /// After `stop`, waits for those callbacks and for the tasks of `run_on_executor` that have
  /// begun. It does not wait for one that the calling thread is in.
  void join();

  // Where the calling thread is.
  /// In a task of this dispatcher's `run_on_executor`.
  bool is_in_executor_task() const;
  /// On the callback thread of any dispatcher whose host gave no executor.
  static bool is_callback_thread();
  /// In `run_callback`, as is a coroutine that has been resumed.
  static bool is_in_callback();
  /// In one of this dispatcher's callbacks.
  bool is_in_own_callback() const;

 private:
  class PendingCallback;

  void stop_thread_if_idle() OXCART_REQUIRES(mutex_);

  const Executor host_executor_;
  const rpc::LogSink log_;
  const std::shared_ptr<Coroutines> coroutines_ = std::make_shared<Coroutines>();

  Mutex mutex_;
  ConditionVariable task_changed_;
  std::shared_ptr<SerialExecutor> callback_thread_ OXCART_GUARDED_BY(mutex_);
  std::size_t pending_callbacks_ OXCART_GUARDED_BY(mutex_) = 0;
  std::size_t running_tasks_ OXCART_GUARDED_BY(mutex_) = 0;
  bool is_stopped_ OXCART_GUARDED_BY(mutex_) = false;
};

}  // namespace oxcart
