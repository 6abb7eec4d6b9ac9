#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "oxcart/tree/convert.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

/// The mean of some tensors on the CPU, by their samples. Tensors that are all equal keep their
/// bits. Integers and bools are not averaged: the first one stays.
struct WeightedMean {
  /// Returns false, and changes nothing, if the shapes differ.
  bool add(const WeightedMean& other);

  std::int64_t weight = 0;
  std::optional<at::Tensor> value{};  ///< In float64 once it is of tensors that differ.
  OXCART_FIELDS(weight, value)
};

bool is_inexact(const at::Tensor& tensor);
/// In float64, or in complex128.
at::Tensor widest(const at::Tensor& tensor);

}  // namespace oxcart
