#include "oxcart/batching/pad_arrays.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/batching/array_to_fill.h"
#include "oxcart/tree/detail/accelerator.h"
#include "oxcart/tree/errors.h"
#include "ragged/slots.h"
#include "ragged/sparse.h"

namespace oxcart {
namespace {

// The array that has an item's dtype and device.
const Array& values_of(const Leaf& item) {
  const auto* dense = std::get_if<Array>(&item);
  return dense != nullptr ? *dense : std::get<Composite>(item).parts.back();
}

std::string summary(const Leaf& item) {
  return fmt::format("{}{} of shape {} on {}", std::holds_alternative<Array>(item) ? "" : "sparse ",
                     values_of(item).dtype.name(), describe(shape_of(item)),
                     values_of(item).device.str());
}

// What must be the same in all items, and is not. Null if there is no such thing.
const char* difference(const Leaf& item, const Leaf& first) {
  if (shape_of(item).size() != shape_of(first).size()) return "ranks";
  if (values_of(item).dtype.scalar != values_of(first).dtype.scalar) return "dtypes";
  if (values_of(item).device != values_of(first).device) return "devices";
  return item.index() != first.index() ? "layouts" : nullptr;
}

Array array_bound_for(ArrayDevice destination, const DType& dtype, ShapeView sizes,
                      ArrayDevice device) {
  if (!device.is_cpu() || destination.is_cpu()) return array_to_fill(dtype, sizes, device);
  const std::size_t nbytes = checked_nbytes(sizes, dtype.itemsize);
  return Array::in(ArrayKind::kTensor, dtype, sizes,
                   Accelerator::get().allocate_pinned(nbytes, destination));
}

Composite pad_sparse(std::span<const Leaf> items, const RaggedLayout& layout) {
  const Shape slot = layout.slot_shape();
  std::vector<CooPiece> pieces;
  pieces.reserve(items.size());
  for (const Leaf& leaf : items) {
    const auto& item = std::get<Composite>(leaf);
    const auto& first = std::get<Composite>(items.front());
    if (sparse_dims(item) != sparse_dims(first)) {
      throw BatchError(fmt::format("item {} has {} sparse dims, and item 0 has {}", pieces.size(),
                                   sparse_dims(item), sparse_dims(first)));
    }
    Shape origin(slot.size());
    for (std::size_t dim = 0; dim < slot.size() && layout.form.side == Side::kLeft; ++dim) {
      origin[dim] = slot[dim] - item.sizes[dim];
    }
    origin.insert(origin.begin() + layout.form.batch_dim, std::ssize(pieces));
    pieces.push_back({&item, std::move(origin)});
  }
  return join_coo(pieces, layout.shape, layout.form.batch_dim);
}

}  // namespace

RaggedLayout layout_of_items(std::span<const Leaf> items, const Pad& pad, std::int64_t batch_dim) {
  pad.validate();
  std::vector<ShapeView> shapes;
  shapes.reserve(items.size());
  for (const Leaf& item : items) {
    if (const char* what = difference(item, items.front())) {
      throw BatchError(fmt::format("item {} is {}, and item 0 is {}: their {} differ",
                                   shapes.size(), summary(item), summary(items.front()), what));
    }
    shapes.emplace_back(shape_of(item));
  }
  if (!items.empty()) return RaggedLayout::fitting(shapes, std::ssize(shapes[0]), pad, batch_dim);
  constexpr auto kMost = static_cast<std::int64_t>(kMaxRank);
  std::int64_t rank = 1;
  for (const std::int64_t dim : pad.dims.value_or(Shape())) {
    if (dim >= -kMost && dim < kMost) rank = std::max(rank, dim < 0 ? -dim : dim + 1);
  }
  return RaggedLayout::fitting({}, rank, pad, batch_dim);
}

std::int64_t choose_mask_rank(const RaggedLayout& layout, std::optional<std::int64_t> wanted) {
  if (wanted && (*wanted < 0 || *wanted > std::ssize(layout.shape))) {
    throw BatchError(
        fmt::format("mask_dim is {}, but the data has {} dims", *wanted, layout.shape.size()));
  }
  const Shape slot = layout.slot_shape();
  Shape item = slot;
  std::int64_t least = 0;
  std::int64_t neediest = 0;
  for (std::int64_t row = 0; row < layout.rows() && element_count(slot) > 0; ++row) {
    layout.narrow_to_item(item, row);
    std::int64_t rank = 0;
    for (std::int64_t dim = 0; dim < std::ssize(slot); ++dim) {
      if (item[dim] != slot[dim]) rank = dim + 2;
    }
    if (element_count(item) == 0) rank = 1;  // Its whole slot is padding.
    if (rank > least) neediest = row;
    least = std::max(least, rank);
  }
  if (wanted.value_or(least) >= least) return wanted.value_or(least);
  layout.narrow_to_item(item, neediest);
  throw BatchError(fmt::format(
      "mask_dim is {}, but it takes {} to tell item {} of shape {} from its padding to {}", *wanted,
      least, neediest, describe(item), describe(slot)));
}

PaddedParts pad_items(std::span<const Leaf> items, const RaggedLayout& layout,
                      const PadTarget& target) {
  const DType dtype =
      items.empty() ? DType::of(target.type_of_no_items) : values_of(items[0]).dtype;
  const ArrayDevice device = items.empty() ? kCpu : values_of(items[0]).device;
  const Pattern pattern = pattern_of(target.value, dtype);
  PaddedParts padded;
  CopyPlan plan;
  if (items.empty() || std::holds_alternative<Array>(items[0])) {
    const Array& data = padded.data.emplace<Array>(
        array_bound_for(target.destination, dtype, layout.shape, device));
    const std::size_t runs = 4 * items.size();  // Real and padding, in data and mask.
    if (device.is_cpu()) plan.expect_runs(runs, static_cast<std::int64_t>(data.nbytes()));
    const Slots slots(data, layout.form);
    for (std::int64_t row = 0; row < layout.rows(); ++row) {
      slots.put(row, std::get<Array>(items[row]), pattern, plan);
    }
  } else if (pattern == Pattern{}) {
    padded.data = pad_sparse(items, layout);
  } else {
    throw BatchError("sparse items can be padded only with 0, not " + target.value.str());
  }
  if (target.mask_rank) {
    padded.mask = array_bound_for(target.destination, DType::of(ElementType::kBool),
                                  layout.mask_shape(*target.mask_rank), device);
    plan_mask(padded.mask, layout, plan);
  }
  plan.run();
  return padded;
}

Array pack_items(const Array& data, const RaggedLayout& layout, Packing packing) {
  Array packed = array_to_fill(data.dtype, layout.packed_shape(packing), data.device);
  CopyPlan plan;
  if (data.device.is_cpu()) {
    plan.expect_runs(layout.rows(), static_cast<std::int64_t>(packed.nbytes()));
  }
  plan_unpad(packed, packing, data, layout, plan);
  plan.run();
  return packed;
}

void check_padded_alike(ShapeView other, ShapeView data, const Raggedness& form) {
  const Raggedness resolved = RaggedLayout::resolve(form, std::ssize(data));
  const auto agrees = [&](std::int64_t dim) {
    return dim < std::ssize(other) && other[dim] == data[dim];
  };
  const auto data_dim = [&resolved](std::int64_t dim) { return resolved.data_dim(dim); };
  if (agrees(resolved.batch_dim) && std::ranges::all_of(resolved.dims, agrees, data_dim)) return;
  throw BatchError(fmt::format(
      "a tensor of shape {} is not padded like data of shape {}: the batch dim and the ragged "
      "dims must agree",
      describe(other), describe(data)));
}

Array make_mask(const RaggedLayout& layout, ArrayDevice device) {
  Array mask = array_to_fill(DType::of(ElementType::kBool),
                             layout.mask_shape(layout.form.mask_rank()), device);
  CopyPlan plan;
  plan_mask(mask, layout, plan);
  plan.run();
  return mask;
}

}  // namespace oxcart
