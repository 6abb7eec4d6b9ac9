#pragma once

#include <ATen/core/TensorBase.h>

#include <utility>

#include "oxcart/tree/containers.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

/// A tensor's memory on its way to one peer, as part of one call's arguments or of one result. It
/// arrives as a tensor. Copies refer to the same gift.
class Gift {
 private:
  friend Gift give(const at::TensorBase& tensor);
  friend struct Registered<Gift>;

  explicit Gift(at::TensorBase tensor) : tensor_(std::move(tensor)) {}

  at::TensorBase tensor_;
};

/// Takes the memory of a tensor from `Peer::allocate`, after which reading or writing that tensor
/// throws. Throws `std::invalid_argument`, and takes nothing, for any other tensor or for one that
/// still has views or other handles.
Gift give(const at::TensorBase& tensor);

template <>
struct Registered<Gift> {
  static const at::TensorBase& flatten(const Gift& gift) { return gift.tensor_; }
};

}  // namespace oxcart
