#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "oxcart/group.h"
#include "oxcart/tree/torch_bridge.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// A copy of a tree's arrays, fused into one flat tensor for each dtype and device. Trees that
/// differ only in the order of their keys are laid out alike.
class Buckets {
 public:
  static bool can_reduce(const Array& array, ReduceOp op);

  Buckets(const Tree& tree, ReduceOp op);

  /// Makes sums exact, or as exact as torch's own, for a group of `members` that all call it.
  void widen(std::size_t members);
  /// To be reduced in place. Their dtypes are ones that every backend has.
  std::vector<at::TensorBase> flats() const;
  /// The result, whose arrays are views of the buckets. Its numbers come from the merged `outline`.
  /// Throws `BatchError` for a sum of integers that does not fit their dtype.
  Tree finish(const Tree& outline, std::size_t members) &&;

 private:
  struct Bucket {
    c10::ScalarType dtype;
    Device device;
    std::int64_t size = 0;
    std::vector<std::size_t> leaves{};
    at::TensorBase flat{};
  };

  at::TensorBase narrowed_sum(const Bucket& bucket, std::size_t members) const;

  const ReduceOp op_;
  Tree tree_;  // Its arrays hold no memory.
  std::vector<Bucket> buckets_;
};

}  // namespace oxcart
