#pragma once

#include <ATen/core/Tensor.h>

#include "oxcart/tree/torch_bridge.h"
#include "ragged/layout.h"

namespace oxcart {

/// A COO tensor, in time and memory that grow with the items' entries. They may be of any sparse
/// layout, and are left as they are.
at::Tensor pad_sparse(at::TensorList items, const RaggedLayout& layout);

}  // namespace oxcart
