#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "oxcart/tree/array.h"

namespace oxcart {

/// Memory for batches. A large buffer comes back when its last reference dies, and is used again:
/// faulting in fresh pages costs several times what filling them does. Any thread may use it.
class BufferPool {
 public:
  /// For batches that are bound for `device`. If that is a GPU, the host memory is pinned, and its
  /// holder must keep it until uploads from it have finished.
  explicit BufferPool(ArrayDevice device = kCpu);

  /// Where to assemble leaves that come from `source`, so that they cross the bus once at most.
  ArrayDevice device_for(ArrayDevice source) const { return source.is_cpu() ? source : device_; }
  Array allocate(ArrayKind kind, DType dtype, ShapeView sizes, ArrayDevice device = kCpu);
  /// Whether the array is in pinned memory of this pool.
  bool has_pinned(const Array& array) const;
  /// Keeps those on the device from reuse until the current stream has finished with them.
  void use_on_current_stream(std::span<const Array> arrays) const;

 private:
  struct FreeList;
  struct Lease;

  Buffer allocate_on_host(std::size_t nbytes);

  std::shared_ptr<FreeList> free_list_;
  ArrayDevice device_;
};

}  // namespace oxcart
