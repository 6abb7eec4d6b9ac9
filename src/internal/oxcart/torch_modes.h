#pragma once

#include <ATen/ThreadLocalState.h>

namespace oxcart {

/// Torch keeps gradient mode, inference mode, autocast and the like for each thread. Coroutines
/// share threads, so each keeps its own here while it is suspended.
class TorchModes {
 public:
  /// Starts as a copy of the calling thread's.
  TorchModes();

  /// Exchanges these with the calling thread's.
  void swap_with_thread();

 private:
  at::ThreadLocalState state_;
  int autocast_depth_;
  bool caches_casts_;
};

/// Autocast keeps its casts of weights, for all threads, until one leaves its outermost block. If
/// one waits inside that block, the weights may have changed since.
void forget_autocast_casts();

}  // namespace oxcart
