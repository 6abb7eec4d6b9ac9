#pragma once

#include <ATen/ThreadLocalState.h>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

/// Autocast keeps its casts of weights, for all threads, until one leaves its outermost block. If
/// one waits inside that block, the weights may have changed since. Never call this with the GIL:
/// torch takes the GIL while it holds the casts' lock.
void forget_autocast_casts();

/// Torch keeps gradient mode, inference mode, autocast and the like for each thread. Coroutines
/// share threads, so each keeps its own here while it is suspended.
class TorchModes {
 public:
  /// Starts as a copy of the calling thread's.
  TorchModes();

  /// Exchanges these with the calling thread's, and calls `forget_casts` if either is in autocast.
  void swap_with_thread(void (*forget_casts)() = forget_autocast_casts);

 private:
  at::ThreadLocalState state_;
  int autocast_depth_;
  bool caches_casts_;
};

}  // namespace oxcart
