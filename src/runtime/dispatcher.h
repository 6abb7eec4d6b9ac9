#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "oxcart/options.h"
#include "runtime/coroutines.h"

namespace oxcart {

/// Runs the host's code where it may block and use the peer: on the host's executor, or on a thread
/// that starts with the first callback. The executor is never called by a thread that reads the
/// links, so it may block too. Any thread may use this.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  using Task = std::function<void()>;

  Dispatcher(Executor executor, rpc::LogSink log)
      : executor_(std::move(executor)), log_(std::move(log)) {}
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;
  ~Dispatcher();

  /// Returns what starts `callback`, which neither blocks nor throws.
  Task defer(Task callback);
  /// Lets nothing that `callback` throws through. `owner` logs that, unless it is null.
  static void run_callback(const Task& callback, const Dispatcher* owner);

  Coroutines& coroutines() const { return *coroutines_; }

  bool has_executor() const { return static_cast<bool>(executor_); }
  /// Runs `task` on the executor, and waits for its end. Returns false, and never runs it, if the
  /// executor drops it or `stop` comes first. Throws what the executor throws.
  bool run_on_executor(const Task& task);

  void warn(std::string_view message) const;

  /// The callbacks that were deferred still run.
  void stop();
  /// After `stop`, waits for those and for the tasks that are running on the executor, but for any
  /// that the calling thread is in.
  void join();
  /// Whether the calling thread is in `run_on_executor`'s task.
  bool is_on_errand() const;
  /// Whether it is the own thread of any dispatcher that has no executor.
  static bool is_callback_thread();
  /// Whether it is in `run_callback`, as is a coroutine that has been resumed.
  static bool is_in_callback();
  /// Whether it is in one of this dispatcher's.
  bool is_in_own_callback() const;

 private:
  class Ticket;
  struct Errand;

  void work();

  const Executor executor_;
  const rpc::LogSink log_;
  const std::shared_ptr<Coroutines> coroutines_ = std::make_shared<Coroutines>();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable errand_changed_;
  std::deque<Task> callbacks_;
  std::size_t tickets_ = 0;  // Callbacks whose futures have yet to end.
  std::size_t running_errands_ = 0;
  bool is_stopped_ = false;
  bool is_working_ = false;
  std::thread thread_;
};

}  // namespace oxcart
