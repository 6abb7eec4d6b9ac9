#include "groups/collectives/buckets.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "groups/collectives/arithmetic.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/detail/accelerator.h"
#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

ElementType result_type(ElementType type, ReduceOp op) {
  const bool is_bool = type == ElementType::kBool;
  if (op == ReduceOp::kMean && (is_bool || is_integer(kind_of(type)))) return ElementType::kFloat64;
  return op == ReduceOp::kSum && is_bool ? ElementType::kInt64 : type;
}

// `kUndefined` for a type that cannot be reduced.
ElementType travelling_type(ElementType type, ReduceOp op) {
  using enum ElementType;
  switch (const ElementType result = result_type(type, op)) {
    case kBool:
      return kUInt8;
    case kInt16:
    case kUInt16:
    case kUInt32:
      return kInt64;
    case kFloat16:
    case kBFloat16:
      return op == ReduceOp::kMean ? kFloat32 : result;  // The sum must not overflow.
    case kComplex64:
    case kComplex128:
      return op == ReduceOp::kMin || op == ReduceOp::kMax ? kUndefined : result;
    case kUInt8:
    case kInt8:
    case kInt32:
    case kInt64:
    case kFloat32:
    case kFloat64:
      return result;
    default:
      return kUndefined;
  }
}

void use_device(ArrayDevice device) {
  if (!device.is_cpu()) Accelerator::get().make_current(device);
}

// `part`'s place in `flat`. It moves `offset` on, in bytes.
Array next_slice(const Array& flat, const Array& part, std::size_t& offset) {
  Array slice = Array::over(part.kind, flat.dtype, part.sizes, flat.data + offset, flat.buffer);
  slice.device = flat.device;
  offset += slice.nbytes();
  return slice;
}

// The numbers, and then their high halves. The sum of those shows whether the numbers' overflowed.
Array with_high_halves(const Array& flat) {
  const Array host = dense_on(kCpu, flat);
  const std::span numbers = host.elements<std::int64_t>();
  Array both = Array::empty(flat.kind, flat.dtype, {2 * std::ssize(numbers)});
  const auto halves = std::ranges::copy(numbers, both.elements<std::int64_t>().begin()).out;
  std::ranges::transform(numbers, halves, [](std::int64_t number) { return number >> 32; });
  return dense_on(flat.device, both);
}

// Of the sum of such arrays. Each member's low half carries at most 1 into the high one.
std::optional<std::int64_t> first_overflow(const Array& sums, std::size_t members) {
  const Array host = dense_on(kCpu, sums);
  const std::span both = host.elements<std::int64_t>();
  const std::int64_t count = std::ssize(both) / 2;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto carry = static_cast<std::uint64_t>(both[i] >> 32) - both[count + i];
    if (carry > members) return i;
  }
  return std::nullopt;
}

std::optional<std::int64_t> first_difference(const Array& a, const Array& b) {
  if (are_identical(a, b)) return std::nullopt;
  const Array ours = dense_on(kCpu, a);
  const Array theirs = dense_on(kCpu, b);
  const char* const found = std::mismatch(ours.data, ours.data + ours.nbytes(), theirs.data).first;
  return (found - ours.data) / a.dtype.itemsize;
}

}  // namespace

bool Buckets::can_reduce(const Array& array, ReduceOp op) {
  return array.kind == ArrayKind::kBatchSize ||
         travelling_type(array.dtype.scalar, op) != ElementType::kUndefined;
}

Buckets::Buckets(const Tree& tree, ReduceOp op, BufferPool* pool) : op_(op), tree_(tree) {
  for (const std::size_t leaf : tree.structure.sorted_leaves()) {
    const auto* array = std::get_if<Array>(&tree.leaves[leaf]);
    if (array == nullptr || array->kind == ArrayKind::kBatchSize) continue;
    auto bucket = std::ranges::find_if(buckets_, [array](const Bucket& each) {
      return each.type == array->dtype.scalar && each.device.is_cpu() == array->device.is_cpu();
    });
    if (bucket == buckets_.end()) {
      bucket = buckets_.insert(bucket, {array->dtype.scalar, array->device});
    }
    if (bucket->device != array->device) throw BatchError("a tree to reduce may use one GPU only");
    bucket->size += element_count(array->sizes);
    bucket->leaves.push_back(leaf);
  }
  for (Bucket& bucket : buckets_) {
    const DType dtype = DType::of(bucket.type);
    const Array flat = pool != nullptr
                           ? pool->allocate(ArrayKind::kTensor, dtype, {bucket.size}, bucket.device)
                           : Array::empty(ArrayKind::kTensor, dtype, {bucket.size}, bucket.device);
    CopyPlan plan;
    std::size_t offset = 0;
    for (const std::size_t leaf : bucket.leaves) {
      auto& part = std::get<Array>(tree_.leaves[leaf]);
      plan.add(next_slice(flat, part, offset), part);
      part.buffer = {};
    }
    plan.run();
    bucket.flat = as_type(flat, travelling_type(bucket.type, op));
    finish_queued_work(bucket.device);  // The reducer's thread goes on, on another stream.
  }
}

void Buckets::widen(std::size_t members) {
  using enum ElementType;
  if (op_ != ReduceOp::kSum || members == 1) return;
  for (auto& [type, device, size, leaves, flat] : buckets_) {
    use_device(device);
    if (type == kUInt8 || type == kInt8) {
      flat = as_type(flat, kInt32);
    } else if (type == kInt32) {
      flat = as_type(flat, kInt64);
    } else if (type == kInt64) {
      flat = with_high_halves(flat);
    } else if ((type == kFloat16 || type == kBFloat16) && members > 2) {
      flat = as_type(flat, kFloat32);  // Then the sum is rounded once.
    }
  }
}

void Buckets::for_each_flat(FunctionRef<void(const Array&)> visit) const {
  using enum ElementType;
  for (const Bucket& bucket : buckets_) {
    if (bucket.size == 0) continue;
    use_device(bucket.device);
    const ElementType type = bucket.flat.dtype.scalar;
    const ElementType real = type == kComplex64 ? kFloat32 : type == kComplex128 ? kFloat64 : type;
    visit(flat_view(bucket.flat, real));
  }
}

// The reduced elements, in the type of the result.
Array Buckets::narrowed(const Bucket& bucket, std::size_t members) const {
  const Array& wide = bucket.flat;
  Array result = as_type(wide, result_type(bucket.type, op_));
  std::optional<std::int64_t> wrong;
  if (wide.sizes[0] > bucket.size) {
    wrong = first_overflow(wide, members);
  } else if (result.dtype != wide.dtype && is_integer(kind_of(result.dtype.scalar))) {
    wrong = first_difference(as_type(result, wide.dtype.scalar), wide);
  }
  if (wrong) refuse_sum(bucket, *wrong);
  return result;
}

void Buckets::refuse_sum(const Bucket& bucket, std::int64_t index) const {
  const auto leaf = std::ranges::find_if(bucket.leaves, [&](std::size_t each) {
    index -= element_count(std::get<Array>(tree_.leaves[each]).sizes);
    return index < 0;
  });
  throw BatchError(fmt::format("the sum at {} does not fit {}",
                               quote_path(tree_.structure.leaf_path(*leaf)),
                               DType::of(bucket.type).name()));
}

Tree Buckets::finish(const Tree& outline, std::size_t members) && {
  for (std::size_t sorted = 0; sorted < tree_.leaves.size(); ++sorted) {
    Leaf& leaf = tree_.leaves[tree_.structure.sorted_leaves()[sorted]];
    if (std::holds_alternative<Value>(leaf)) {
      leaf = outline.leaves.at(outline.structure.sorted_leaves()[sorted]);
    }
  }
  for (const Bucket& bucket : buckets_) {
    use_device(bucket.device);
    if (op_ == ReduceOp::kMean) divide({&bucket.flat, 1}, static_cast<double>(members));
    const Array flat = narrowed(bucket, members);
    finish_queued_work(bucket.device);
    std::size_t offset = 0;
    for (const std::size_t leaf : bucket.leaves) {
      tree_.leaves[leaf] = next_slice(flat, std::get<Array>(tree_.leaves[leaf]), offset);
    }
  }
  return std::move(tree_);
}

}  // namespace oxcart
