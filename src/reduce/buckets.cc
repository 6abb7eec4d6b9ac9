#include "reduce/buckets.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <utility>

#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/detail/accelerator.h"

namespace oxcart {
namespace {

using Type = c10::ScalarType;

bool is_ordering(ReduceOp op) { return op == ReduceOp::kMin || op == ReduceOp::kMax; }

Type result_type(Type type, ReduceOp op) {
  if (op == ReduceOp::kMean && c10::isIntegralType(type, /*includeBool=*/true)) return Type::Double;
  return op == ReduceOp::kSum && type == Type::Bool ? Type::Long : type;
}

// Undefined for one that cannot be reduced.
Type travelling_type(Type type, ReduceOp op) {
  switch (result_type(type, op)) {
    case Type::Bool:
      return Type::Byte;
    case Type::Short:
    case Type::UInt16:
    case Type::UInt32:
      return Type::Long;
    case Type::Half:
    case Type::BFloat16:
      return op == ReduceOp::kMean ? Type::Float : type;  // The sum must not overflow.
    case Type::ComplexFloat:
    case Type::ComplexDouble:
      return is_ordering(op) ? Type::Undefined : type;
    case Type::Byte:
    case Type::Char:
    case Type::Int:
    case Type::Long:
    case Type::Float:
    case Type::Double:
      return result_type(type, op);
    default:
      return Type::Undefined;
  }
}

// `part`'s place in `flat`. It moves `offset` on, in bytes.
Array next_slice(const Array& flat, const Array& part, std::size_t& offset) {
  Array slice = Array::over(part.kind, flat.dtype, part.sizes, flat.data + offset, flat.storage);
  slice.device = flat.device;
  offset += slice.nbytes();
  return slice;
}

}  // namespace

bool Buckets::can_reduce(const Array& array, ReduceOp op) {
  return array.kind == ArrayKind::kBatchSize ||
         travelling_type(array.dtype.scalar, op) != Type::Undefined;
}

Buckets::Buckets(const Tree& tree, ReduceOp op) : op_(op), tree_(tree) {
  for (const std::size_t leaf : tree.structure.sorted_leaves()) {
    const auto* array = std::get_if<Array>(&tree.leaves[leaf]);
    if (array == nullptr || array->kind == ArrayKind::kBatchSize) continue;
    auto bucket = std::ranges::find_if(buckets_, [array](const Bucket& each) {
      return each.dtype == array->dtype.scalar && each.device.type() == array->device.type();
    });
    if (bucket == buckets_.end()) {
      bucket = buckets_.insert(bucket, {array->dtype.scalar, array->device});
    }
    if (bucket->device != array->device) throw BatchError("a tree to reduce may use one GPU only");
    bucket->size += c10::multiply_integers(array->sizes);
    bucket->leaves.push_back(leaf);
  }
  for (Bucket& bucket : buckets_) {
    const Array flat =
        Array::empty(ArrayKind::kTensor, DType::of(bucket.dtype), {bucket.size}, bucket.device);
    CopyPlan plan;
    std::size_t offset = 0;
    for (const std::size_t leaf : bucket.leaves) {
      auto& part = std::get<Array>(tree_.leaves[leaf]);
      plan.add(next_slice(flat, part, offset), part);
      part.storage = {};
    }
    plan.run();
    bucket.flat = at::Tensor(flat.tensor()).to(travelling_type(bucket.dtype, op));
    finish_queued_work(bucket.device);
  }
}

std::vector<at::TensorBase> Buckets::flats() const {
  std::vector<at::TensorBase> flats;
  for (const Bucket& bucket : buckets_) {
    const at::Tensor flat(bucket.flat);
    if (bucket.size > 0)
      flats.push_back(flat.is_complex() ? at::view_as_real(flat).view(-1) : flat);
  }
  return flats;
}

Tree Buckets::finish(const Tree& outline, std::size_t members) && {
  for (std::size_t sorted = 0; sorted < tree_.leaves.size(); ++sorted) {
    Leaf& leaf = tree_.leaves[tree_.structure.sorted_leaves()[sorted]];
    if (std::holds_alternative<Value>(leaf)) {
      leaf = outline.leaves.at(outline.structure.sorted_leaves()[sorted]);
    }
  }
  for (const Bucket& bucket : buckets_) {
    const at::Tensor sum(bucket.flat);
    if (op_ == ReduceOp::kMean) sum.div_(static_cast<double>(members));
    const Array flat = Array::of(sum.to(result_type(bucket.dtype, op_)));
    finish_queued_work(bucket.device);
    std::size_t offset = 0;
    for (const std::size_t leaf : bucket.leaves) {
      tree_.leaves[leaf] = next_slice(flat, std::get<Array>(tree_.leaves[leaf]), offset);
    }
  }
  return std::move(tree_);
}

void finish_queued_work(c10::Device device) {
  if (!device.is_cpu())
    Accelerator::of_torch()->record(Accelerator::Stream::kCurrent, device)->wait();
}

}  // namespace oxcart
