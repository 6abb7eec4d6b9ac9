#include "os/fork_delay.h"

#include <pthread.h>

#include "os/fd.h"

namespace oxcart::rpc {
namespace {

// A fork goes before new readers, which could otherwise keep it waiting for good.
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

pthread_rwlock_t* fork_lock() {
  static pthread_rwlock_t lock = kUnlocked;
  [[maybe_unused]] static const int registered = [] {
    // A holder may make an `Fd`, so a fork must take this lock first: later handlers run earlier.
    fork_generation();
    return pthread_atfork([] { pthread_rwlock_wrlock(&lock); },
                          [] { pthread_rwlock_unlock(&lock); }, [] { lock = kUnlocked; });
  }();
  return &lock;
}

}  // namespace

ForkDelay::ForkDelay() { pthread_rwlock_rdlock(fork_lock()); }

ForkDelay::~ForkDelay() { pthread_rwlock_unlock(fork_lock()); }

}  // namespace oxcart::rpc
