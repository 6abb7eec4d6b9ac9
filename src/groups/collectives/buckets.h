#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "oxcart/base/function_ref.h"
#include "oxcart/batching/buffer_pool.h"
#include "oxcart/group.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// A copy of a tree's arrays, fused into one flat array for each dtype and device. Trees that
/// differ only in the order of their keys are laid out alike.
///
/// Any thread may make it. The other methods are for the reducer's thread: they make a bucket's GPU
/// the current one before they touch it, so that no context appears on another GPU.
class Buckets {
 public:
  static bool can_reduce(const Array& array, ReduceOp op);

  /// Its memory on the host comes from `pool`, unless that is null.
  Buckets(const Tree& tree, ReduceOp op, BufferPool* pool);

  /// Makes sums exact, or as exact as torch's own, for a group of `members` that all call it.
  void widen(std::size_t members);
  /// Visits the arrays that are to be reduced in place. Every backend has their dtypes.
  void for_each_flat(FunctionRef<void(const Array&)> visit) const;
  /// The result, whose arrays are views of the buckets. Its numbers come from the merged `outline`.
  /// Throws `BatchError` for a sum of integers that does not fit their dtype.
  Tree finish(const Tree& outline, std::size_t members) &&;

 private:
  struct Bucket {
    ElementType type;  // Of its leaves.
    ArrayDevice device;
    std::int64_t size = 0;
    std::vector<std::size_t> leaves{};
    Array flat{};
  };

  Array narrowed(const Bucket& bucket, std::size_t members) const;
  [[noreturn]] void refuse_sum(const Bucket& bucket, std::int64_t index) const;

  const ReduceOp op_;
  Tree tree_;  // Its arrays hold no memory.
  std::vector<Bucket> buckets_;
};

}  // namespace oxcart
