#include "net/loop.h"

#include <pthread.h>

#include <array>
#include <csignal>
#include <exception>
#include <future>
#include <system_error>
#include <tuple>
#include <utility>

#include "os/events.h"
#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"

namespace oxcart::rpc {
namespace {

void check(int status, const char* action) {
  if (status < 0) throw std::system_error(-status, std::generic_category(), action);
}

// libuv frees a handle's slot after the current callback, so the callback lives with the handle.
template <typename Handle>
struct Bound : Handle {
  std::function<void()> callback;

  static void call(Handle* handle) { static_cast<Bound*>(handle)->callback(); }
};

template <typename Handle, typename Init>
std::shared_ptr<Handle> open_handle(std::function<void()> callback, Init init) {
  auto bound = std::make_unique<Bound<Handle>>();
  bound->callback = std::move(callback);
  check(init(bound.get()), "cannot add to the I/O loop");
  return {bound.release(), [](Handle* handle) {
            uv_close(reinterpret_cast<uv_handle_t*>(handle), [](uv_handle_t* closed) {
              delete static_cast<Bound<Handle>*>(reinterpret_cast<Handle*>(closed));
            });
          }};
}

}  // namespace

Loop::Loop() {
  // Without descriptors, libuv aborts in a process's first loop, and leaks some in a later one.
  constexpr std::size_t kDescriptorsNeeded = 6;
  std::ignore = std::array<EventFd, kDescriptorsNeeded>();
  check(uv_loop_init(&loop_), "uv_loop_init");
  wake_.data = this;
  check(uv_async_init(&loop_, &wake_,
                      [](uv_async_t* wake) { static_cast<Loop*>(wake->data)->run_tasks(); }),
        "uv_async_init");
  thread_ = std::thread([this] {
    // Signals belong to the host program's threads.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "oxcart-io");
    uv_run(&loop_, UV_RUN_DEFAULT);
    before_unseen_close();
    uv_loop_close(&loop_);
  });
}

Loop::~Loop() { stop(); }

bool Loop::post(std::function<void()> task) {
  const Lock lock(mutex_);
  if (stopping_) return false;
  tasks_.push_back(std::move(task));
  uv_async_send(&wake_);
  return true;
}

// The exception does not go through the promise: the I/O thread would share it with the caller,
// by a reference count that the thread sanitizer cannot see.
bool Loop::run(const std::function<void()>& task) {
  std::exception_ptr failure;
  const auto finished = std::make_shared<std::promise<void>>();
  const std::future<void> result = finished->get_future();
  const bool posted = post([&task, &failure, finished] {
    try {
      task();
    } catch (...) {
      failure = std::current_exception();
    }
    finished->set_value();
  });
  if (posted) result.wait();
  if (failure) std::rethrow_exception(failure);
  return posted;
}

void Loop::stop() {
  {
    const Lock lock(mutex_);
    if (std::exchange(stopping_, true)) return;
    uv_async_send(&wake_);
  }
  thread_.join();
}

void Loop::run_tasks() {
  Lock lock(mutex_);
  const std::vector<std::function<void()>> tasks = std::exchange(tasks_, {});
  const bool last = stopping_;
  lock.unlock();
  for (const auto& task : tasks) task();
  if (last) uv_close(reinterpret_cast<uv_handle_t*>(&wake_), nullptr);
}

Watch::Watch(Loop& loop, int fd, uv_poll_event event, std::function<void()> callback)
    : handle_(open_handle<uv_poll_t>(std::move(callback), [&](uv_poll_t* handle) {
        return uv_poll_init(loop.get(), handle, fd);
      })) {
  uv_poll_start(handle_.get(), event,
                [](uv_poll_t* handle, int, int) { Bound<uv_poll_t>::call(handle); });
}

Timer::Timer(Loop& loop, Duration delay, std::function<void()> callback)
    : handle_(open_handle<uv_timer_t>(std::move(callback), [&](uv_timer_t* handle) {
        return uv_timer_init(loop.get(), handle);
      })) {
  uv_update_time(loop.get());
  uv_timer_start(handle_.get(), Bound<uv_timer_t>::call,
                 std::chrono::floor<std::chrono::milliseconds>(delay).count() + 1, 0);
}

struct Lookup::Pending {
  EventFd finished;
  Mutex mutex;
  Result result OXCART_GUARDED_BY(mutex);
};

Lookup::Lookup(Loop& loop, const Address& address, std::function<void(Result)> callback)
    : pending_(std::make_shared<Pending>()),
      watch_(loop, pending_->finished.fd(), UV_READABLE,
             [pending = pending_, callback = std::move(callback)] {
               pending->finished.clear();
               Lock lock(pending->mutex);
               Result result = std::move(pending->result);
               lock.unlock();
               callback(std::move(result));
             }) {
  std::thread([pending = pending_, address] {
    const Lock lock(pending->mutex);
    try {
      pending->result.endpoints = resolve(address, /*numeric_only=*/false);
    } catch (const std::exception& error) {
      pending->result.error = error.what();
    }
    pending->finished.set();
  }).detach();
}

}  // namespace oxcart::rpc
