#include "runtime/strand.h"

#include <utility>

#include "runtime/waiting.h"

namespace oxcart {

void Strand::start(Task on_alarm, std::function<void(const std::exception&)> on_error) {
  const std::scoped_lock lock(mutex_);
  thread_ = std::thread(
      [self = shared_from_this(), on_alarm = std::move(on_alarm), on_error = std::move(on_error)] {
        while (const Task task = self->next(on_alarm)) {
          try {
            task();
          } catch (const std::exception& error) {
            on_error(error);
          }
        }
      });
}

void Strand::stop(Task last) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(is_stopping_, true)) tasks_.push_back(std::move(last));
  lock.unlock();
  changed_.notify_one();
  std::call_once(joined_, [this] {
    if (thread_.get_id() == std::this_thread::get_id()) thread_.detach();
    if (thread_.joinable()) thread_.join();
  });
}

bool Strand::post(Task task) {
  std::unique_lock lock(mutex_);
  if (is_stopping_) return false;
  tasks_.push_back(std::move(task));
  lock.unlock();
  changed_.notify_one();
  return true;
}

void Strand::when_done(const rpc::Future& call, std::function<void(const rpc::Future&)> task) {
  call.on_done([self = shared_from_this(), call, task = std::move(task)]() mutable {
    self->post([call, task = std::exchange(task, nullptr)] { task(call); });
  });
}

void Strand::ring_by(rpc::TimePoint time) {
  std::unique_lock lock(mutex_);
  if (time >= alarm_) return;
  alarm_ = time;
  lock.unlock();
  changed_.notify_one();
}

Strand::Task Strand::next(const Task& on_alarm) {
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    const rpc::TimePoint alarm = alarm_;
    if (rpc::Clock::now() >= alarm) {
      alarm_ = rpc::kNever;
      return on_alarm;
    }
    if (!tasks_.empty()) break;
    wait_until(changed_, lock, alarm, nullptr,
               [&] { return is_stopping_ || !tasks_.empty() || alarm_ != alarm; });
  }
  if (tasks_.empty()) return nullptr;
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace oxcart
