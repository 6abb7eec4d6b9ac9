#include "ragged/layout.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "oxcart/tree/errors.h"
#include "oxcart/tree/torch_bridge.h"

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
  if (!array.dtype.numpy.empty() || !c10::isIntegralType(torch_type(array.dtype), false)) {
    if (array.nbytes() == 0) return {};  // As from an empty list.
    throw BatchError("sizes must be integers, not " + array.dtype.name());
  }
  const Array dense = array.dtype.scalar == ScalarType::kInt64
                          ? array.is_contiguous() ? array : array.clone()
                          : array_of(tensor_of(array).to(c10::kLong));
  std::vector<std::int64_t> integers(dense.nbytes() / sizeof(std::int64_t));
  std::copy_n(dense.data, dense.nbytes(), reinterpret_cast<char*>(integers.data()));
  return integers;
}

// A float may be rounded, as by `torch.full`, but not to zero or infinity. An int, such as a token,
// must stay as it is.
bool keeps(const c10::Scalar& value, const c10::Scalar& stored, bool is_float) {
  const c10::complex<double> before = value.toComplexDouble();
  const c10::complex<double> after = stored.toComplexDouble();
  if (!is_float) return before == after;
  if (value.isIntegral(true)) return static_cast<long double>(value.toLong()) == after.real();
  const auto alike = [](double a, double b) {
    if (std::isnan(a)) return std::isnan(b);
    return std::isfinite(a) ? std::isfinite(b) && (a == 0) == (b == 0) : a == b;
  };
  return alike(before.real(), after.real()) && alike(before.imag(), after.imag());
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

RaggedLayout RaggedLayout::of(ShapeView shape, const Array& sizes, const Raggedness& form) {
  const std::int64_t rank = std::ssize(shape);
  const std::int64_t batch_dim = checked_batch_dim(form.batch_dim, rank);
  RaggedLayout layout{
      Shape(shape), {Pad{.dims = form.dims}.dims_for(rank - 1), batch_dim, form.side}, {}};
  const Shape& dims = layout.form.dims;
  const Shape expected{layout.rows(), std::ssize(dims)};
  const bool may_be_flat = dims.size() == 1 || layout.rows() == 0;
  if (sizes.sizes != expected && !(may_be_flat && sizes.sizes == Shape{layout.rows()})) {
    throw BatchError(
        fmt::format("sizes has the shape {}, but data of shape {} with dims {} needs {}",
                    describe(sizes.sizes), describe(shape), describe(dims), describe(expected)));
  }
  layout.sizes = read_integers(sizes);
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
    item[form.dims[0]] = c10::sum_integers(sizes);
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
  Array array = Array::empty(ArrayKind::kTensor, DType::of(ScalarType::kInt64),
                             {rows(), std::ssize(form.dims)});
  std::ranges::copy(sizes, reinterpret_cast<std::int64_t*>(array.data));
  return array;
}

Pattern pattern_of(const c10::Scalar& value, const DType& dtype) {
  if (!dtype.numpy.empty()) throw BatchError("torch has no dtype like " + dtype.numpy);
  const c10::complex<double> number = value.toComplexDouble();
  Pattern pattern{};
  if (std::bit_cast<Pattern>(number) == pattern) return pattern;  // Even a dtype of mere bits.
  try {
    const at::Tensor element = at::scalar_tensor(value, torch_type(dtype));
    if (keeps(value, element.item(), element.is_floating_point() || element.is_complex())) {
      for (std::size_t at = 0; at < pattern.size(); at += dtype.itemsize) {
        std::memcpy(&pattern[at], element.const_data_ptr(), dtype.itemsize);
      }
      return pattern;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next line says it better.
  }
  throw BatchError(
      fmt::format("the padding value {} cannot be held by {}", c10::toString(value), dtype.name()));
}

}  // namespace oxcart
