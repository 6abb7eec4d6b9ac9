#include "oxcart/rpc/mutex.h"

#include "os/events.h"

namespace oxcart::rpc {

void InlineMutex::wait_and_lock() {
  while (state_.exchange(kAwaited, std::memory_order_acquire) != kFree) {
    futex_wait(state_, kAwaited, kNever);
  }
}

void InlineMutex::wake(std::atomic<std::uint32_t>& state) { futex_wake(state, 1); }

}  // namespace oxcart::rpc
