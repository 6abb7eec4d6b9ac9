#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/future.h"

namespace oxcart {

/// A thread that runs tasks in order, so that the state which only they touch needs no lock.
/// Tasks must not block. Any thread may use it.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  using Task = std::function<void()>;

  /// `on_error` is told of a task that throws.
  void start(Task on_alarm, std::function<void(const std::exception&)> on_error);
  /// Runs `last` after the tasks so far, drops all later ones, and waits for the thread to end.
  void stop(Task last);

  /// False if the task is dropped.
  bool post(Task task);
  void when_done(const rpc::Future& call, std::function<void(const rpc::Future&)> task);
  /// The alarm rings once, at the earliest time that has been asked for since it last did.
  void ring_by(rpc::TimePoint time);

 private:
  /// Empty when it is time to end.
  Task next(const Task& on_alarm);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  rpc::TimePoint alarm_ = rpc::kNever;
  bool is_stopping_ = false;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace oxcart
