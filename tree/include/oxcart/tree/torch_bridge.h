#pragma once

#include <ATen/core/Tensor.h>

#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/composite.h"
#include "oxcart/tree/detail/converter.h"

// Between libtorch's types and Oxcart's.

namespace oxcart {

inline DType dtype_of(c10::ScalarType type) { return DType::of(static_cast<ScalarType>(type)); }
inline c10::ScalarType torch_type(const DType& dtype) {
  if (dtype.scalar == ScalarType::kUndefined) return c10::ScalarType::Undefined;
  return static_cast<c10::ScalarType>(dtype.scalar);
}
inline c10::Device torch_device(Device device) {
  if (device.is_cpu()) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.index())};
}

/// It keeps the storage alive.
Buffer buffer_of(const c10::Storage& storage);

/// Shares the tensor's memory, unless it has a conjugate or negative bit, or is on another kind of
/// device.
Array array_of(const at::TensorBase& tensor);
/// Shares the memory if the array owns it and is contiguous, and copies otherwise.
at::Tensor tensor_of(const Array& array);
/// The memory of a contiguous array, as a uint8 tensor.
at::Tensor bytes_of(const Array& array);

/// Takes a sparse tensor, or a nested one of the strided layout.
Composite composite_of(const at::TensorBase& tensor);
/// Validates a private copy of the indices. Throws `EncodeError`.
at::Tensor tensor_of(const Composite& composite);

namespace detail {

/// An undefined tensor is None.
void write_tensor(TreeBuilder& out, const at::TensorBase& tensor);
at::Tensor read_tensor(const Subtree& in);

template <std::derived_from<at::TensorBase> T>
struct Converter<T> {
  static void write(TreeBuilder& out, const T& tensor) { write_tensor(out, tensor); }
  static T read(const Subtree& in) { return T(read_tensor(in)); }
};
template <>
inline constexpr bool kIsTensor<at::Tensor> = true;

}  // namespace detail
}  // namespace oxcart
