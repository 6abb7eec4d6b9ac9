#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace oxcart {

/// From the dense gradient of a result to those of its inputs.
using Backward = std::function<std::vector<at::Tensor>(const at::Tensor&)>;

/// Whether autograd follows the tensor. A forward-mode tangent counts, so that `with_gradient`
/// refuses it rather than have it dropped.
bool is_tracked(const at::Tensor& tensor);

/// Gives `result`, which was computed from `inputs` behind autograd's back, its place in the graph.
at::Tensor with_gradient(at::Tensor result, at::TensorList inputs, Backward backward);

}  // namespace oxcart
