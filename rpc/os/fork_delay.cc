#include "os/fork_delay.h"

#include <pthread.h>

#include <atomic>
#include <thread>

#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"

namespace oxcart::rpc {
namespace {

struct Delays {
  // A fork holds it while it waits, or new delays could keep it waiting for good.
  Mutex gate;
  std::atomic<int> count = 0;
};

Delays& delays() {
  static Delays all;
  [[maybe_unused]] static const int registered = [] {
    const auto wait_for_none = []() OXCART_NO_THREAD_SAFETY_ANALYSIS {
      all.gate.lock();
      while (all.count > 0) std::this_thread::yield();
    };
    const auto reopen = []() OXCART_NO_THREAD_SAFETY_ANALYSIS { all.gate.unlock(); };
    // A holder may make an `Fd`, so a fork must wait here first: later handlers run earlier.
    fork_generation();
    return pthread_atfork(wait_for_none, reopen, reopen);
  }();
  return all;
}

}  // namespace

ForkDelay::ForkDelay() {
  const Lock lock(delays().gate);
  ++delays().count;
}

ForkDelay::~ForkDelay() { --delays().count; }

}  // namespace oxcart::rpc
