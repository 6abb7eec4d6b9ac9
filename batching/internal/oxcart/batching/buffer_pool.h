#pragma once

#include <cstddef>
#include <memory>

#include "oxcart/batching/detail/accelerator.h"
#include "oxcart/tree/array.h"

namespace oxcart {

/// Memory for batches. A large buffer comes back when its last reference dies, and is used again:
/// faulting in fresh pages costs several times what filling them does. Any thread may use it.
class BufferPool {
 public:
  BufferPool();
  /// For batches that are bound for `device`. Its host memory is pinned.
  BufferPool(std::shared_ptr<Accelerator> accelerator, Device device);

  /// Where to assemble leaves that come from `source`, so that they cross the bus once at most.
  Device device_for(Device source) const { return source.is_cpu() ? source : device_; }
  Array allocate(ArrayKind kind, DType dtype, ShapeView sizes, Device device = kCpu);
  /// Keeps an array on the device from reuse until the current stream has finished with it.
  void use_on_current_stream(const Array& array) const;

 private:
  struct FreeList;
  struct Lease;

  Buffer allocate_on_host(std::size_t nbytes);

  std::shared_ptr<FreeList> free_list_;
  std::shared_ptr<Accelerator> accelerator_;
  Device device_{kCpu};
};

}  // namespace oxcart
