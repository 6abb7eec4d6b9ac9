#pragma once

#include <cstddef>
#include <memory>

#include "oxcart/batching/detail/accelerator.h"
#include "oxcart/batching/detail/array.h"

namespace oxcart {

/// Memory for batches. A large buffer comes back when its last reference dies, and is used again:
/// faulting in fresh pages costs several times what filling them does. Any thread may use it.
class BufferPool {
 public:
  BufferPool();
  /// For batches that are bound for `device`. Its host memory is pinned.
  BufferPool(std::shared_ptr<Accelerator> accelerator, c10::Device device);

  /// Where to assemble leaves that come from `source`, so that they cross the bus once at most.
  c10::Device device_for(c10::Device source) const { return source.is_cpu() ? source : device_; }
  Array allocate(ArrayKind kind, DType dtype, c10::IntArrayRef sizes,
                 c10::Device device = c10::kCPU);
  /// Keeps an array on the device from reuse until the current stream has finished with it.
  void use_on_current_stream(const Array& array) const;

 private:
  struct Shelf;
  struct Loan;

  c10::Storage allocate_on_host(std::size_t nbytes);

  std::shared_ptr<Shelf> shelf_;
  std::shared_ptr<Accelerator> accelerator_;
  c10::Device device_{c10::kCPU};
};

}  // namespace oxcart
