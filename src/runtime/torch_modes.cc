#include "oxcart/torch_modes.h"

#include <utility>
#include "oxcart/tree/torch_bridge.h"

// From <ATen/autocast_mode.h>, which includes every operator.
namespace at::autocast {
TORCH_API void clear_cache();
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace oxcart {
namespace {

int autocast_depth() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

}  // namespace

TorchModes::TorchModes()
    : autocast_depth_(autocast_depth()), caches_casts_(at::autocast::is_autocast_cache_enabled()) {}

void TorchModes::swap_with_thread(void (*forget_casts)()) {
  TorchModes outgoing;
  at::ThreadLocalState::setThreadLocalState(state_);
  int depth = outgoing.autocast_depth_;
  while (depth < autocast_depth_) depth = at::autocast::increment_nesting();
  while (depth > autocast_depth_) depth = at::autocast::decrement_nesting();
  at::autocast::set_autocast_cache_enabled(caches_casts_);
  if (autocast_depth_ > 0 || outgoing.autocast_depth_ > 0) forget_casts();
  *this = std::move(outgoing);
}

void forget_autocast_casts() { at::autocast::clear_cache(); }

}  // namespace oxcart
