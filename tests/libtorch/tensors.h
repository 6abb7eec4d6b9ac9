#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <cstdint>
#include <random>
#include <vector>

#include "../batching/trees.h"
#include "oxcart/libtorch/bridge.h"

// Short ways to put tensors into trees, and to take them out.

namespace oxcart::test {

inline Tree tensor(const at::Tensor& value) {
  const bool dense = value.layout() == c10::kStrided && !value.is_nested();
  return dense ? leaf(array_of(value)) : leaf(composite_of(value));
}

inline at::Tensor tensor_at(const Tree& tree, std::size_t index = 0) {
  const Leaf& found = tree.leaves.at(index);
  const Array* array = std::get_if<Array>(&found);
  return array != nullptr ? tensor_of(*array) : tensor_of(std::get<Composite>(found));
}

/// An int64 tensor that counts up from `start`.
inline at::Tensor counting(c10::IntArrayRef sizes, std::int64_t start = 0) {
  return at::arange(start, start + c10::multiply_integers(sizes), c10::kLong).view(sizes);
}

/// Random values under random strides: gaps, repeats, an offset and any order of dims.
inline at::Tensor random_view(std::mt19937& random, c10::IntArrayRef sizes, c10::ScalarType dtype) {
  const auto rank = static_cast<std::int64_t>(sizes.size());
  std::vector<std::int64_t> order;
  for (std::int64_t dim = 0; dim < rank; ++dim) {
    order.insert(order.begin() + (random() % 2 == 0 ? 0 : between(random, 0, dim)), dim);
  }
  std::vector<std::int64_t> strides(rank);
  std::int64_t extent = 1;
  for (const std::int64_t dim : order) {
    extent *= random() % 4 == 0 ? 2 : 1;
    strides[dim] = random() % 8 == 0 ? 0 : extent;
    extent *= std::max<std::int64_t>(sizes[dim], 1);
  }
  const std::int64_t offset = between(random, 0, 3);
  return counting({extent + offset}, between(random, 0, 99))
      .remainder(101)
      .to(dtype)
      .as_strided(sizes, strides, offset);
}

}  // namespace oxcart::test
