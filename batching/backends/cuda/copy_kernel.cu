#include <cuda_runtime_api.h>

#include "device/copy_grid.h"
#include "oxcart/batching/kernel_launcher.h"

// The runtime here is linked statically, beside torch's own. The two share the driver's primary
// contexts, and so their streams and memory. Nothing loads the driver until the first call.

namespace oxcart {
namespace grid {
namespace {

// __grid_constant__ lets threads read the parameter in place, rather than each copy it.
__global__ void __launch_bounds__(kThreadsPerBlock)
    copy_by_small_table(const __grid_constant__ SmallTable table, TableSize size) {
  run_thread(table.bytes, size, gridDim.x, blockIdx.x, threadIdx.x);
}

__global__ void __launch_bounds__(kThreadsPerBlock)
    copy_by_table(const void* table, TableSize size) {
  run_thread(table, size, gridDim.x, blockIdx.x, threadIdx.x);
}

const char* text_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <typename Table>
const char* launch_kernel(void (*kernel)(Table, TableSize), const Table& table, TableSize size,
                          int device, void* stream) {
  // Torch's guard skips this for a new thread's device 0, which then has no context.
  if (const char* error = text_of(cudaSetDevice(device))) return error;
  // Unlike <<<...>>>, this returns the error of this launch, and not one that came before.
  void* arguments[] = {const_cast<Table*>(&table), &size};
  return text_of(cudaLaunchKernel(kernel, static_cast<unsigned>(blocks_for(size)), kThreadsPerBlock,
                                  arguments, 0, static_cast<cudaStream_t>(stream)));
}

class CudaLauncher final : public KernelLauncher {
 public:
  const char* load(int device) const override {
    cudaFuncAttributes attributes;
    cudaError_t error = cudaSetDevice(device);
    if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, copy_by_small_table);
    if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, copy_by_table);
    return text_of(error);
  }

  bool is_capturing(int device, void* stream) const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return cudaSetDevice(device) == cudaSuccess &&
           cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) == cudaSuccess &&
           status != cudaStreamCaptureStatusNone;
  }

  const char* launch(const SmallTable& table, TableSize size, int device,
                     void* stream) const override {
    return launch_kernel(copy_by_small_table, table, size, device, stream);
  }

  const char* launch(const void* table, TableSize size, int device, void* stream) const override {
    return launch_kernel(copy_by_table, table, size, device, stream);
  }
};

}  // namespace
}  // namespace grid

const KernelLauncher* built_kernel_launcher() {
  static const auto* const launcher = new grid::CudaLauncher;  // Threads may outlive `main`.
  return launcher;
}

}  // namespace oxcart
