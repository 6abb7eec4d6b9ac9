#include "os/fork_hook.h"

#include <pthread.h>

#include <unordered_set>

#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"

namespace oxcart::rpc {

// There is one for the process, as there are fork handlers. It is never destroyed, because threads
// may outlive `main`.
class ForkHook::Registry {
 public:
  static Registry& get() {
    static auto* const instance = new Registry;
    return *instance;
  }

  void add(ForkHook* hook) {
    const Lock lock(mutex_);
    hooks_.insert(hook);
  }

  void remove(ForkHook* hook) {
    const Lock lock(mutex_);
    hooks_.erase(hook);
  }

 private:
  Registry() {
    // An owner may close an `Fd` under its lock, so a fork must come here first: later handlers
    // run earlier.
    fork_generation();
    pthread_atfork([] { get().before_fork(); }, [] { get().after_fork(&Steps::in_parent); },
                   [] { get().after_fork(&Steps::in_child); });
  }

  // A fork holds the locks from one of these two to the other, which Clang cannot follow.
  void before_fork() OXCART_NO_THREAD_SAFETY_ANALYSIS {
    mutex_.lock();
    for (ForkHook* hook : hooks_) {
      hook->mutex_.lock();
      hook->steps_.before();
    }
  }

  void after_fork(std::function<void()> Steps::* step) OXCART_NO_THREAD_SAFETY_ANALYSIS {
    for (ForkHook* hook : hooks_) {
      (hook->steps_.*step)();
      hook->mutex_.unlock();
    }
    mutex_.unlock();
  }

  Mutex mutex_;
  std::unordered_set<ForkHook*> hooks_ OXCART_GUARDED_BY(mutex_);
};

ForkHook::ForkHook(Mutex& mutex, Steps steps) : mutex_(mutex), steps_(std::move(steps)) {
  Registry::get().add(this);
}

ForkHook::~ForkHook() { Registry::get().remove(this); }

}  // namespace oxcart::rpc
