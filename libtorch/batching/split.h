#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace oxcart {

using Split = std::vector<at::Tensor> (at::Tensor::*)(c10::IntArrayRef, std::int64_t) const;

/// What `split` gives, with a gradient that takes linear time. A narrow for each part would make it
/// quadratic. So would one split: autograd looks at all of a node's outputs for each of them.
std::vector<at::Tensor> split_in_tree(const at::Tensor& whole, c10::IntArrayRef sizes,
                                      std::int64_t dim, Split split);

}  // namespace oxcart
