#pragma once

#include <cstdint>

namespace oxcart {
namespace grid {

/// A table is `copies` of `Copy`, by rising `first_tile`, and then their `Dim`s.
struct TableSize {
  std::int64_t copies;
  std::int64_t tiles;
};

/// A table that fits a kernel's parameters, and so needs no upload.
struct SmallTable {
  alignas(16) char bytes[4000];  // NOLINT(modernize-avoid-c-arrays): the GPU reads it.
};

}  // namespace grid

/// The calls into CUDA's runtime. Those that return text give null, or else what went wrong.
class KernelLauncher {
 public:
  virtual ~KernelLauncher() = default;

  /// Makes the device current, and loads the kernel for it.
  virtual const char* load(int device) const = 0;
  virtual bool is_capturing(int device, void* stream) const = 0;
  virtual const char* launch(const grid::SmallTable& table, grid::TableSize size, int device,
                             void* stream) const = 0;
  /// `table` is in the device's memory.
  virtual const char* launch(const void* table, grid::TableSize size, int device,
                             void* stream) const = 0;
};

/// Null in a build without nvcc. The build takes it from one of backends/, and only a program that
/// calls it links CUDA's runtime.
const KernelLauncher* built_kernel_launcher();

}  // namespace oxcart
