#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/base/function_ref.h"
#include "oxcart/batching/kernel_launcher.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/strided_copy.h"

// The two ways in which an `Accelerator` runs copies within a GPU.

namespace oxcart {

/// Runs all the copies as one launch of Oxcart's CUDA kernel. Any thread may use it.
class CopyKernel {
 public:
  /// Queues a copy of a host array on the launch's stream. The array may go once it returns.
  using Upload = FunctionRef<Buffer(const Array&)>;

  explicit CopyKernel(const KernelLauncher* launcher = built_kernel_launcher())
      : launcher_(launcher) {}

  // Both of these make the device current, so call them under torch's guard for it.

  /// Null if the kernel was built, and this driver and GPU can run it.
  const char* why_unusable(ArrayDevice device);
  /// `stream` is a `cudaStream_t`.
  void run(std::span<const StridedCopy> copies, ArrayDevice device, void* stream,
           Upload upload) const;

 private:
  const KernelLauncher* launcher_;
  // By index. Null until the device is first asked about, and empty if it runs the kernel.
  std::array<std::atomic<const char*>, 128> verdicts_{};
};

/// One call of torch's `copy_` or `fill_`, on integers. Its arrays own no memory.
struct OperatorStep {
  Array target;
  std::optional<Array> source;
  std::int64_t value = 0;  ///< Fills the target if there is no source.
};

/// The same copies for where the kernel cannot run. They work on the CPU too.
std::vector<OperatorStep> operator_steps(std::span<const StridedCopy> copies, ArrayDevice device);

}  // namespace oxcart
