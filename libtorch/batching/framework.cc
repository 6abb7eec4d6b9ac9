#include "framework.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>

#include <utility>

// From <ATen/autocast_mode.h>, which includes every operator.
namespace at::autocast {
TORCH_API void clear_cache();
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

// Autocast keeps its casts of weights, for all threads, until a thread leaves its outermost block.
// The weights may change while one waits inside that block, so the casts are dropped before each
// handler, and whenever a coroutine inside autocast is suspended or resumed.

namespace oxcart {
namespace {

int autocast_depth() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

class LibtorchModes final : public ThreadModes {
 public:
  void swap_with_thread() override {
    Modes outgoing;
    at::ThreadLocalState::setThreadLocalState(held_.state);
    int depth = outgoing.depth;
    while (depth < held_.depth) depth = at::autocast::increment_nesting();
    while (depth > held_.depth) depth = at::autocast::decrement_nesting();
    at::autocast::set_autocast_cache_enabled(held_.caches_casts);
    if (held_.depth > 0 || outgoing.depth > 0) at::autocast::clear_cache();
    held_ = std::move(outgoing);
  }

 private:
  // It starts as a copy of the calling thread's.
  struct Modes {
    at::ThreadLocalState state;
    int depth = autocast_depth();
    bool caches_casts = at::autocast::is_autocast_cache_enabled();
  };

  Modes held_;
};

}  // namespace

void LibtorchFramework::start_worker() { at::init_num_threads(); }

void LibtorchFramework::before_handler() {
  c10::GradMode::set_enabled(false);
  at::autocast::clear_cache();
}

bool LibtorchFramework::set_gradients(bool enabled) {
  const bool were_on = c10::GradMode::is_enabled();
  c10::GradMode::set_enabled(enabled);
  return were_on;
}

std::unique_ptr<ThreadModes> LibtorchFramework::copy_modes() {
  return std::make_unique<LibtorchModes>();
}

std::int64_t LibtorchFramework::thread_count() { return at::get_num_threads(); }

std::optional<std::string> LibtorchFramework::message_of(const std::exception& thrown) {
  const auto* const error = dynamic_cast<const c10::Error*>(&thrown);
  if (error == nullptr) return std::nullopt;
  return error->what_without_backtrace();
}

}  // namespace oxcart
