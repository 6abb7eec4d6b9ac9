#pragma once

#include <ATen/core/Tensor.h>

#include "oxcart/gift.h"
#include "oxcart/libtorch/bridge.h"

namespace oxcart {

/// Takes the memory of a tensor from `Peer::allocate`, after which reading or writing that tensor
/// throws. Throws `std::invalid_argument`, and takes nothing, for any other tensor or for one that
/// still has views or other handles.
Gift give(const at::TensorBase& tensor);

namespace detail {

template <>
struct Allocated<c10::ScalarType> {
  using Result = at::Tensor;
  using Sizes = c10::IntArrayRef;
  static ElementType scalar_type(c10::ScalarType type) { return static_cast<ElementType>(type); }
  static at::Tensor wrap(const Array& array) { return tensor_of(array); }
};

template <>
struct Allocated<DefaultDType> : Allocated<c10::ScalarType> {
  static ElementType scalar_type(DefaultDType /*none*/) { return ElementType::kFloat32; }
};

}  // namespace detail
}  // namespace oxcart
