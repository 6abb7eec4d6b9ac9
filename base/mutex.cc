#include "oxcart/base/mutex.h"

#include "oxcart/base/futex.h"

// With `std::mutex` in its place, an empty call takes 7% more instructions.

namespace oxcart {

void Mutex::wait_and_take() {
  while (state_.exchange(kAwaited, std::memory_order_acquire) != kFree) {
    futex_wait(state_, kAwaited, kNever);
  }
}

void Mutex::wake(std::atomic<std::uint32_t>& state) { futex_wake(state, 1); }

}  // namespace oxcart
