#pragma once

#include <ATen/core/Tensor.h>

namespace oxcart {

/// Why a copy plan cannot serve `tensor`, as the end of a sentence. Null if it can, or if the
/// tensor is merely sparse.
inline const char* why_unsupported(const at::Tensor& tensor) {
  if (!tensor.defined()) return "is undefined";
  if (tensor.is_nested()) return "is a nested tensor";
  if (tensor.is_quantized()) return "is quantized";
  if (tensor.is_mkldnn()) return "has the mkldnn layout";
  if (tensor.unsafeGetTensorImpl()->is_python_dispatch())
    return "is of a subclass with its own dispatch";
  return tensor.is_cpu() || tensor.is_cuda() ? nullptr : "is neither on the CPU nor on CUDA";
}

}  // namespace oxcart
