#include "device/backend.h"

#include "oxcart/batching/detail/accelerator.h"

namespace oxcart {

bool has_cuda_kernels() { return false; }

void run_on_device(std::span<const CopyPlan::Copy> copies, Device device) {
  run_with_operators(copies, device);
}

}  // namespace oxcart
