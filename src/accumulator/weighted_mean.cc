#include "accumulator/weighted_mean.h"

#include <ATen/ops/where.h>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

bool is_inexact(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

at::Tensor widest(const at::Tensor& tensor) {
  return tensor.to(tensor.is_complex() ? c10::kComplexDouble : c10::kDouble);
}

bool WeightedMean::add(const WeightedMean& other) {
  if (!other.value) return true;
  if (!value) {
    *this = other;
    return true;
  }
  if (value->sizes() != other.value->sizes()) return false;
  const bool is_same = value->dtype() == other.value->dtype() && value->equal(*other.value);
  if (is_inexact(*value) && !is_same) {
    const at::Tensor ours = widest(*value);
    const at::Tensor theirs = widest(*other.value);
    const at::Tensor sum = ours.mul(weight).add(theirs.mul(other.weight));
    value = at::where(ours.eq(theirs), ours, sum.div(weight + other.weight));
  }
  weight += other.weight;
  return true;
}

}  // namespace oxcart
