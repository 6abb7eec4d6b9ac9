#pragma once

#include <ATen/core/Tensor.h>

#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/composite.h"

// Between libtorch's types and Oxcart's.

namespace oxcart {

inline DType dtype_of(c10::ScalarType type) { return DType::of(static_cast<ElementType>(type)); }

/// It keeps the storage alive.
Buffer buffer_of(const c10::Storage& storage);

/// Shares the tensor's memory, unless it has a conjugate or negative bit, or is on another kind of
/// device.
Array array_of(const at::TensorBase& tensor);
/// Shares the memory if the array owns it and is contiguous, and copies otherwise.
at::Tensor tensor_of(const Array& array);

/// Takes a sparse tensor, or a nested one of the strided layout.
Composite composite_of(const at::TensorBase& tensor);
/// Validates a private copy of the indices. Throws `EncodeError`.
at::Tensor tensor_of(const Composite& composite);

}  // namespace oxcart
