#include "backends/cuda/copy_kernel.h"

namespace oxcart::grid {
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

template <typename Table>
cudaError_t launch_kernel(void (*kernel)(Table, TableSize), const Table& table, TableSize size,
                          int device, cudaStream_t stream) {
  // This runtime is linked statically, and torch's may not have made the device current yet.
  if (const cudaError_t error = cudaSetDevice(device); error != cudaSuccess) return error;
  kernel<<<static_cast<unsigned>(blocks_for(size)), kThreadsPerBlock, 0, stream>>>(table, size);
  return cudaGetLastError();
}

}  // namespace

cudaError_t launch(const SmallTable& table, TableSize size, int device, cudaStream_t stream) {
  return launch_kernel(copy_by_small_table, table, size, device, stream);
}

cudaError_t launch(const void* table, TableSize size, int device, cudaStream_t stream) {
  return launch_kernel(copy_by_table, table, size, device, stream);
}

}  // namespace oxcart::grid
