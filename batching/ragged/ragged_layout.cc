#include "oxcart/batching/ragged_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "oxcart/tree/detail/elements.h"
#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

std::int64_t checked_batch_dim(std::int64_t batch_dim, std::int64_t data_rank) {
  if (batch_dim < -data_rank || batch_dim >= data_rank) {
    throw BatchError(
        fmt::format("the batch dim cannot be {}: the batch has {} dims", batch_dim, data_rank));
  }
  return batch_dim < 0 ? batch_dim + data_rank : batch_dim;
}

std::vector<std::int64_t> read_integers(const Array& array) {
  if (array.nbytes() == 0) return {};  // An empty list has any dtype.
  if (!is_integer(kind_of(array.dtype.scalar))) {
    throw BatchError("sizes must be integers, not " + array.dtype.name());
  }
  const bool is_ready = array.dtype.scalar == ElementType::kInt64 && array.is_contiguous();
  const Array dense = is_ready ? array : cast(array, ElementType::kInt64);
  std::vector<std::int64_t> integers(dense.nbytes() / sizeof(std::int64_t));
  std::memcpy(integers.data(), dense.data, dense.nbytes());
  return integers;
}

// A float may be rounded, as by `torch.full`, but not to zero or infinity. An int, such as a token,
// must stay as it is.
bool keeps(const Number& value, const Number& stored) {
  if (value.kind() < NumberKind::kFloat || stored.kind() < NumberKind::kFloat) {
    return value == stored;
  }
  const auto alike = [](long double a, long double b) {
    if (std::isnan(a)) return std::isnan(b);
    if (std::isinf(a)) return a == b;
    return std::isfinite(b) && (a < 0) == (b < 0) && (a > 0) == (b > 0);
  };
  return alike(value.real(), stored.real()) && alike(value.imag(), stored.imag());
}

}  // namespace

RaggedLayout RaggedLayout::fitting(std::span<const ShapeView> items, std::int64_t rank,
                                   const Pad& pad, std::int64_t batch_dim) {
  RaggedLayout layout{
      {}, {pad.dims_for(rank), checked_batch_dim(batch_dim, rank + 1), pad.side}, {}};
  const Shape& dims = layout.form.dims;
  Shape slot = items.empty() ? Shape(rank) : Shape(items.front());
  layout.sizes.reserve(items.size() * dims.size());
  Shape longest;
  for (std::size_t i = 0; i < dims.size(); ++i)
    longest.push_back(pad.length_of(i).value_or(INT64_MAX));
  for (std::size_t row = 0; row < items.size(); ++row) {
    const ShapeView item = items[row];
    for (std::int64_t dim = 0; dim < rank; ++dim) {
      if (item[dim] == slot[dim] || std::ranges::find(dims, dim) != dims.end()) continue;
      throw BatchError(
          fmt::format("item {} has the shape {}, and item 0 has {}: dim {} differs, but dims is {}",
                      row, describe(item), describe(items.front()), dim, describe(dims)));
    }
    for (std::size_t i = 0; i < dims.size(); ++i) {
      const std::int64_t size = item[dims[i]];
      if (size > longest[i]) {
        throw BatchError(fmt::format("item {} has size {} on dim {}, and length is only {}", row,
                                     size, dims[i], longest[i]));
      }
      slot[dims[i]] = std::max(slot[dims[i]], size);
      layout.sizes.push_back(size);
    }
  }
  for (std::size_t i = 0; i < dims.size(); ++i) {
    const std::optional<std::int64_t> size = pad.padded_size(i, slot[dims[i]]);
    if (!size) throw BatchError("no batch can have items of the shape " + describe(slot));
    slot[dims[i]] = *size;
  }
  layout.shape = std::move(slot);
  layout.shape.insert(layout.shape.begin() + layout.form.batch_dim, std::ssize(items));
  return layout;
}

Raggedness RaggedLayout::resolve(const Raggedness& form, std::int64_t rank) {
  const std::int64_t batch_dim = checked_batch_dim(form.batch_dim, rank);
  return {Pad{.dims = form.dims}.dims_for(rank - 1), batch_dim, form.side};
}

RaggedLayout RaggedLayout::of(ShapeView shape, const Array& sizes, const Raggedness& form) {
  RaggedLayout layout{Shape(shape), resolve(form, std::ssize(shape)), {}};
  const Shape& dims = layout.form.dims;
  const Shape expected{layout.rows(), std::ssize(dims)};
  const bool may_be_flat = dims.size() == 1 || layout.rows() == 0;
  if (sizes.sizes != expected && !(may_be_flat && sizes.sizes == Shape{layout.rows()})) {
    throw BatchError(
        fmt::format("sizes has the shape {}, but data of shape {} with dims {} needs {}",
                    describe(sizes.sizes), describe(shape), describe(dims), describe(expected)));
  }
  layout.sizes = read_integers(sizes.device.is_cpu() ? sizes : sizes.to(kCpu));
  const std::int64_t* size = layout.sizes.data();
  for (std::int64_t row = 0; row < layout.rows() && !dims.empty(); ++row) {
    for (const std::int64_t dim : dims) {
      const std::int64_t room = shape[layout.form.data_dim(dim)];
      if (*size < 0 || *size > room) {
        throw BatchError(fmt::format("item {} has size {} on dim {}, which must be 0 to {} there",
                                     row, *size, dim, room));
      }
      ++size;
    }
  }
  return layout;
}

Shape RaggedLayout::slot_shape() const {
  Shape slot = shape;
  slot.erase(slot.begin() + form.batch_dim);
  return slot;
}

Shape RaggedLayout::packed_shape(Packing packing) const {
  Shape item = slot_shape();
  if (packing == Packing::kJoined) {
    if (form.dims.size() != 1) {
      throw BatchError("items can be packed along one ragged dim, but dims is " +
                       describe(form.dims));
    }
    item[form.dims[0]] = std::reduce(sizes.begin(), sizes.end());
    return item;
  }
  std::int64_t elements = 0;
  for (std::int64_t row = 0; row < rows(); ++row) {
    narrow_to_item(item, row);
    elements += element_count(item);
  }
  return {elements};
}

Array RaggedLayout::sizes_array() const {
  return Array::of(sizes, {rows(), std::ssize(form.dims)});
}

FlatViews RaggedLayout::flat_views() const {
  Shape item = slot_shape();
  const std::int64_t rank = std::ssize(item);
  std::vector<std::int64_t> shapes(rows() * rank);
  std::vector<std::int64_t> strides(rows() * rank);
  std::vector<std::int64_t> offsets(rows());
  for (std::int64_t row = 0, offset = 0; row < rows(); ++row) {
    narrow_to_item(item, row);
    std::int64_t stride = 1;
    for (std::int64_t dim = rank - 1; dim >= 0; stride *= item[dim--]) {
      shapes[row * rank + dim] = item[dim];
      strides[row * rank + dim] = stride;
    }
    offsets[row] = std::exchange(offset, offset + stride);
  }
  return {Array::of(shapes, {rows(), rank}), Array::of(strides, {rows(), rank}),
          Array::of(offsets)};
}

Pattern pattern_of(const Number& value, const DType& dtype) {
  if (!dtype.numpy.empty()) throw BatchError("an array of " + dtype.numpy + " cannot be padded");
  Pattern pattern{};
  // Even a dtype of mere bits has a zero.
  if (value == 0 && !std::signbit(value.real()) && !std::signbit(value.imag())) return pattern;
  if (kind_of(dtype.scalar) == NumberKind::kNone || !keeps(value, converted(value, dtype.scalar))) {
    throw BatchError(
        fmt::format("the padding value {} cannot be held by {}", value.str(), dtype.name()));
  }
  for (std::size_t at = 0; at < pattern.size(); at += dtype.itemsize) {
    store_element(dtype.scalar, value, &pattern[at]);
  }
  return pattern;
}

}  // namespace oxcart
