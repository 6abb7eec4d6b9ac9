#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <cstdint>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

/// A tensor that is about to be written whole. A large one asks for huge pages, since faulting in
/// small ones costs several times what filling them does.
inline at::Tensor empty_to_fill(c10::IntArrayRef shape, const at::TensorOptions& options) {
  constexpr std::uintptr_t kHugePage = 2 << 20;
  at::Tensor tensor = at::empty(shape, options);
  if (tensor.is_cpu() && tensor.nbytes() >= 2 * kHugePage && !options.pinned_memory()) {
    const auto start = reinterpret_cast<std::uintptr_t>(tensor.data_ptr());
    const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
    const std::uintptr_t end = (start + tensor.nbytes()) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
  return tensor;
}

}  // namespace oxcart
