#pragma once

#include <cassert>
#include <exception>
#include <functional>
#include <memory>
#include <string>

#include "oxcart/base/clock.h"
#include "oxcart/base/thread_annotations.h"

namespace oxcart {

/// A thread that runs tasks one at a time, in the order in which they were posted. State that only
/// its tasks touch needs no lock, and can be marked `OXCART_GUARDED_BY` the executor.
///
/// Any thread may use it, and so may its own tasks. No lock is held while a task runs or is
/// destroyed. In a forked child it refuses every task, and waits for nothing.
class OXCART_CAPABILITY("executor") SerialExecutor {
 public:
  using Task = std::function<void()>;
  using ErrorHandler = std::function<void(const std::exception&)>;

  /// The system shows the first 15 characters of `thread_name`.
  explicit SerialExecutor(std::string thread_name);
  SerialExecutor(const SerialExecutor&) = delete;
  SerialExecutor& operator=(const SerialExecutor&) = delete;
  /// Stops, and waits for the thread unless it is the calling one or has been detached. Declare an
  /// executor after the members that its tasks use.
  ~SerialExecutor();

  // The executor destroys these two after its last task, so they may own the executor's owner.
  /// `handler` is told of a task that throws. Without one, tasks must not throw.
  void on_error(ErrorHandler handler);
  /// `task` is what `alarm_by` runs.
  void on_alarm(Task task);

  /// Starts the thread, so that nothing later can fail to. Otherwise the first task or alarm starts
  /// it. Whichever does throws `std::system_error` if the system refuses.
  void start();

  /// Returns false, and drops the task, once the executor has been stopped.
  bool post(Task task);
  /// Likewise. When its time has come, the task runs ahead of the untimed ones.
  bool post_at(TimePoint time, Task task);
  /// Runs the alarm's task once, at the earliest time that has been asked for since it last ran.
  void alarm_by(TimePoint time);
  /// Returns a function that posts `task` the first time that it is called, such as a future's
  /// callback. It never blocks, and may outlive the executor.
  Task defer(Task task);

  /// Refuses further tasks, and drops the alarm and the timed tasks. The other tasks still run, and
  /// then `last`, if this is the first stop. It does not wait.
  void stop(Task last = nullptr);
  /// Like `stop`, but drops every task that has not begun.
  void cancel();
  /// After a stop, waits for the thread to end, and returns whether it has. In one of the
  /// executor's own tasks it returns false at once.
  bool join(TimePoint until = kNever);
  /// Keeps the destructor from waiting, so that a task which is stuck can be left behind. Such a
  /// task must own all that it uses.
  void detach();

  /// Whether the calling thread is the executor's.
  bool is_current() const;
  /// Begins a function or a task that uses state which is guarded by the executor.
  void assert_current() const OXCART_ASSERT_CAPABILITY(this) { assert(is_current()); }

 private:
  class Queue;

  const std::shared_ptr<Queue> queue_;  // The thread shares it, and so may outlive this object.
};

}  // namespace oxcart
