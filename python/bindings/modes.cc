#include "modes.h"

#include <atomic>
#include <cstdint>

#include "gil.h"
#include "oxcart/tree/detail/framework.h"
#include "package.h"

namespace oxcart::python {
namespace {

std::atomic<std::int64_t> torch_thread_count = 0;  // Zero until torch is imported.
// Once it is set, workers clear autocast's cache before they take the GIL.
std::atomic<const TorchAbi*> cache_clearer = nullptr;

class PythonFramework final : public Framework {
 public:
  void before_handler() override {
    if (const TorchAbi* const abi = cache_clearer.load(std::memory_order_acquire))
      abi->clear_autocast_cache();
  }

  std::int64_t thread_count() override {
    const std::int64_t count = torch_thread_count.load(std::memory_order_relaxed);
    return count > 0 ? count : Framework::thread_count();
  }
};

}  // namespace

void reset_modes(const TorchApi& torch, py::handle stream) {
  // A new thread has gradients on, so its first call comes this way too.
  if (!stream.is_none() || call_fast(torch.is_grad_enabled).ptr() == Py_True) {
    call_fast(package().start_handler, stream);
    note_thread_count(torch);
  }
  // Autocast keeps its casts of weights until a thread leaves its outermost block. If one waits
  // inside that block, the weights may have changed since. Torch gives up the GIL for this, as it
  // must: it takes the GIL while it holds the casts' lock.
  if (cache_clearer.load(std::memory_order_relaxed) != nullptr) return;
  if (torch.abi && without_gil([&] { return torch.abi->clear_autocast_cache(); })) {
    cache_clearer = &*torch.abi;
  } else {
    call_fast(torch.clear_autocast_cache);
  }
}

void note_thread_count(const TorchApi& torch) {
  torch_thread_count = call_fast(torch.get_num_threads).cast<std::int64_t>();
}

void install_framework() { Framework::install(*new PythonFramework); }

}  // namespace oxcart::python
