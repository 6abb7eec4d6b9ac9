#include "oxcart/batching/array_to_fill.h"

#include <sys/mman.h>

#include <cstdint>

namespace oxcart {

Array array_to_fill(const DType& dtype, ShapeView sizes, ArrayDevice device) {
  constexpr std::uintptr_t kHugePage = 2 << 20;
  Array array = Array::empty(ArrayKind::kTensor, dtype, sizes, device);
  if (device.is_cpu() && array.buffer.size() >= 2 * kHugePage) {
    const auto start = reinterpret_cast<std::uintptr_t>(array.data);
    const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
    const std::uintptr_t end = (start + array.buffer.size()) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
  return array;
}

}  // namespace oxcart
