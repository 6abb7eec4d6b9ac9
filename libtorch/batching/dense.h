#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "oxcart/tree/torch_bridge.h"
#include "ragged/layout.h"

// Padding and unpadding of dense tensors that have been checked. Each is the other's gradient.

namespace oxcart {

/// Pads `items` into `data`, which is new, in one run with whatever `plan` holds already.
at::Tensor pad_into(at::Tensor data, at::TensorList items, const RaggedLayout& layout,
                    const Pattern& pattern, CopyPlan& plan);
at::Tensor pack(const at::Tensor& data, const RaggedLayout& layout, Packing packing);
/// Views of the items.
std::vector<at::Tensor> split_packed(const at::Tensor& packed, const RaggedLayout& layout,
                                     Packing packing);

// These give a result its place in the graph, if any input has one.
at::Tensor with_pad_gradient(at::Tensor data, at::TensorList items, const RaggedLayout& layout);
at::Tensor with_pack_gradient(at::Tensor packed, const at::Tensor& data, const RaggedLayout& layout,
                              Packing packing);

}  // namespace oxcart
