#pragma once

#include <cuda_runtime_api.h>

#include "device/copy_grid.h"

// No torch here, so that nvcc never has to get through its headers.

namespace oxcart::grid {

/// A table that fits a kernel's parameters, and so needs no upload.
struct SmallTable {
  alignas(16) char bytes[4000];
};

cudaError_t launch(const SmallTable& table, TableSize size, int device, cudaStream_t stream);
/// `table` is in the device's memory.
cudaError_t launch(const void* table, TableSize size, int device, cudaStream_t stream);

}  // namespace oxcart::grid
