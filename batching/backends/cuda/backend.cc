#include "device/backend.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <stdexcept>
#include <string>

#include "backends/cuda/copy_kernel.h"
#include "device/copy_table.h"
#include "oxcart/batching/detail/accelerator.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

cudaError_t launch(const CopyTable& table, c10::Device device) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  if (table.nbytes() <= sizeof(grid::SmallTable)) {
    grid::SmallTable small{};
    table.write(small.bytes);
    return grid::launch(small, table.size(), device.index(), stream);
  }
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream, &capture);
  if (capture != cudaStreamCaptureStatusNone) {
    throw std::runtime_error("a copy of so many pieces cannot be captured in a CUDA graph");
  }
  // Torch's allocators keep both buffers from reuse until the stream has passed this point.
  const at::Tensor pinned = at::empty({static_cast<std::int64_t>(table.nbytes())},
                                      at::TensorOptions(c10::kByte).pinned_memory(true));
  table.write(pinned.data_ptr());
  const at::Tensor uploaded = pinned.to(device, c10::kByte, /*non_blocking=*/true);
  return grid::launch(uploaded.const_data_ptr(), table.size(), device.index(), stream);
}

}  // namespace

bool has_cuda_kernels() { return true; }

void run_on_device(std::span<const CopyPlan::Copy> copies, Device where) {
  const c10::Device device = torch_device(where);
  const c10::DeviceGuard guard(device);
  if (const cudaError_t error = launch(CopyTable(copies), device); error != cudaSuccess) {
    throw std::runtime_error(std::string("cannot launch the copy kernel: ") +
                             cudaGetErrorString(error));
  }
}

}  // namespace oxcart
