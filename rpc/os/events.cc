#include "os/events.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "oxcart/base/futex.h"

namespace oxcart::rpc {

void wait_readable(int first, int second, TimePoint until) {
  std::array<pollfd, 2> fds{{{first, POLLIN, 0}, {second, POLLIN, 0}}};
  const timespec left = to_timespec(std::max(until - Clock::now(), Duration::zero()));
  ppoll(fds.data(), fds.size(), until == kNever ? nullptr : &left, nullptr);
}

void SharedFd::close() {
  const std::scoped_lock lock(mutex_);
  fd_ = {};
}

EventFd::EventFd() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

void EventFd::set() const {
  fd_.use([](int fd) { eventfd_write(fd, 1); });
}

void EventFd::clear() const {
  eventfd_t count = 0;
  fd_.use([&count](int fd) { eventfd_read(fd, &count); });
}

Alarm::Alarm()
    : fd_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create") {}

void Alarm::ring_by(TimePoint when) {
  if (when >= when_.load()) return;
  const Lock lock(mutex_);
  if (when < when_.load()) schedule(when);
}

bool Alarm::postpone(TimePoint soon, TimePoint later) {
  if (when_.load() >= soon) return false;
  const Lock lock(mutex_);
  if (when_.load() >= soon) return false;
  schedule(later);
  return true;
}

void Alarm::schedule(TimePoint when) {
  when_ = when;
  const itimerspec spec{.it_interval = {}, .it_value = to_timespec(when.time_since_epoch())};
  fd_.use([&spec](int fd) { timerfd_settime(fd, TFD_TIMER_ABSTIME, &spec, nullptr); });
}

void Alarm::cancel() {
  const Lock lock(mutex_);
  if (when_.exchange(kNever) == kNever) return;
  const itimerspec never{};
  fd_.use([&never](int fd) { timerfd_settime(fd, 0, &never, nullptr); });
}

void Alarm::clear() {
  const Lock lock(mutex_);
  when_ = kNever;
  fd_.use([](int fd) {
    std::uint64_t expirations = 0;
    [[maybe_unused]] const ssize_t ignored = read(fd, &expirations, sizeof expirations);
  });
}

}  // namespace oxcart::rpc
