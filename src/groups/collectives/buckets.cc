#include "groups/collectives/buckets.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/detail/accelerator.h"
#include "oxcart/tree/torch_bridge.h"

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

at::Tensor high_half(const at::Tensor& longs) { return at::bitwise_right_shift(longs, 32); }

// `part`'s place in `flat`. It moves `offset` on, in bytes.
Array next_slice(const Array& flat, const Array& part, std::size_t& offset) {
  Array slice = Array::over(part.kind, flat.dtype, part.sizes, flat.data + offset, flat.buffer);
  slice.device = flat.device;
  offset += slice.nbytes();
  return slice;
}

}  // namespace

bool Buckets::can_reduce(const Array& array, ReduceOp op) {
  return array.kind == ArrayKind::kBatchSize ||
         travelling_type(torch_type(array.dtype), op) != Type::Undefined;
}

Buckets::Buckets(const Tree& tree, ReduceOp op) : op_(op), tree_(tree) {
  const c10::InferenceMode normal(false);  // Another thread is to update them.
  for (const std::size_t leaf : tree.structure.sorted_leaves()) {
    const auto* array = std::get_if<Array>(&tree.leaves[leaf]);
    if (array == nullptr || array->kind == ArrayKind::kBatchSize) continue;
    auto bucket = std::ranges::find_if(buckets_, [array](const Bucket& each) {
      return each.dtype == torch_type(array->dtype) &&
             each.device.is_cpu() == array->device.is_cpu();
    });
    if (bucket == buckets_.end()) {
      bucket = buckets_.insert(bucket, {torch_type(array->dtype), array->device});
    }
    if (bucket->device != array->device) throw BatchError("a tree to reduce may use one GPU only");
    bucket->size += element_count(array->sizes);
    bucket->leaves.push_back(leaf);
  }
  for (Bucket& bucket : buckets_) {
    const Array flat =
        Array::empty(ArrayKind::kTensor, dtype_of(bucket.dtype), {bucket.size}, bucket.device);
    CopyPlan plan;
    std::size_t offset = 0;
    for (const std::size_t leaf : bucket.leaves) {
      auto& part = std::get<Array>(tree_.leaves[leaf]);
      plan.add(next_slice(flat, part, offset), part);
      part.buffer = {};
    }
    plan.run();
    bucket.flat = tensor_of(flat).to(travelling_type(bucket.dtype, op));
    finish_queued_work(bucket.device);
  }
}

void Buckets::widen(std::size_t members) {
  if (op_ != ReduceOp::kSum || members == 1) return;
  for (Bucket& bucket : buckets_) {
    const at::Tensor flat(bucket.flat);
    if (bucket.dtype == Type::Byte || bucket.dtype == Type::Char) {
      bucket.flat = flat.to(Type::Int);
    } else if (bucket.dtype == Type::Int) {
      bucket.flat = flat.to(Type::Long);
    } else if (bucket.dtype == Type::Long) {
      bucket.flat = at::cat({flat, high_half(flat)});  // Whose sum shows an overflow.
    } else if ((bucket.dtype == Type::Half || bucket.dtype == Type::BFloat16) && members > 2) {
      bucket.flat = flat.to(Type::Float);  // So that it is rounded once.
    }
  }
}

at::TensorBase Buckets::narrowed_sum(const Bucket& bucket, std::size_t members) const {
  const at::Tensor flat(bucket.flat);
  const at::Tensor wide = flat.slice(0, 0, bucket.size);
  at::Tensor sum = wide.to(result_type(bucket.dtype, op_));
  at::Tensor is_wrong;
  if (flat.numel() > bucket.size) {
    const at::Tensor carry = high_half(sum).sub(flat.slice(0, bucket.size));
    is_wrong = carry.abs().gt(static_cast<std::int64_t>(members));
  } else if (sum.dtype() != wide.dtype() && c10::isIntegralType(sum.scalar_type(), false)) {
    is_wrong = sum.to(wide.scalar_type()).ne(wide);
  }
  if (!is_wrong.defined() || !is_wrong.any().item<bool>()) return sum;
  auto index = is_wrong.nonzero()[0].item<std::int64_t>();
  const auto leaf = std::ranges::find_if(bucket.leaves, [&](std::size_t each) {
    index -= element_count(std::get<Array>(tree_.leaves[each]).sizes);
    return index < 0;
  });
  throw BatchError(fmt::format("the sum at {} does not fit {}",
                               quote_path(tree_.structure.leaf_path(*leaf)),
                               dtype_of(bucket.dtype).name()));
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
    if (op_ == ReduceOp::kMean) at::Tensor(bucket.flat).div_(static_cast<double>(members));
    const Array flat = array_of(narrowed_sum(bucket, members));
    finish_queued_work(bucket.device);
    std::size_t offset = 0;
    for (const std::size_t leaf : bucket.leaves) {
      tree_.leaves[leaf] = next_slice(flat, std::get<Array>(tree_.leaves[leaf]), offset);
    }
  }
  return std::move(tree_);
}

}  // namespace oxcart
