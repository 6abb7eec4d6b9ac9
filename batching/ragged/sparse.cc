#include "ragged/sparse.h"

#include <fmt/format.h>

#include <algorithm>
#include <complex>
#include <cstring>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/batching/array_to_fill.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/detail/elements.h"
#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

std::int64_t entry_count(const Composite& coo) { return coo.parts[1].sizes[0]; }

Array moved_to(const Array& array, ArrayDevice device) {
  return array.device == device ? array : array.to(device);
}

// Reads a tensor's indices, which need not be aligned, on the host.
class IndexReader {
 public:
  explicit IndexReader(const Composite& coo) : indices_(moved_to(coo.parts[0], kCpu)) {}

  std::int64_t at(std::int64_t dim, std::int64_t entry) const {
    std::int64_t index = 0;
    std::memcpy(&index, indices_.data + dim * dim_stride_ + entry * entry_stride_, sizeof index);
    return index;
  }

 private:
  Array indices_;
  std::int64_t dim_stride_ = indices_.strides[0];
  std::int64_t entry_stride_ = indices_.strides[1];
};

Array empty_indices(std::int64_t dims, std::int64_t entries) {
  return array_to_fill(DType::of(ElementType::kInt64), {dims, entries}, kCpu);
}

// `new_dim` is a sparse dim that the pieces lack, or is past all sparse dims.
Array join_indices(std::span<const CooPiece> pieces, std::int64_t dims, std::int64_t new_dim,
                   std::int64_t entries) {
  Array joined = empty_indices(dims, entries);
  std::int64_t start = 0;
  for (const auto& [coo, origin] : pieces) {
    const IndexReader indices(*coo);
    const std::int64_t count = entry_count(*coo);
    for (std::int64_t dim = 0; dim < dims; ++dim) {
      auto* const target = reinterpret_cast<std::int64_t*>(joined.data) + dim * entries + start;
      const std::int64_t offset = origin[dim];
      if (dim == new_dim) {
        std::fill_n(target, count, offset);
        continue;
      }
      const std::int64_t own = dim > new_dim ? dim - 1 : dim;
      for (std::int64_t i = 0; i < count; ++i) target[i] = indices.at(own, i) + offset;
    }
    start += count;
  }
  return joined;
}

// The sum of the values along their dim 0, since torch adds up the entries of one index.
Array sum_of_entries(const Array& values) {
  if (values.sizes[0] == 1) return values.select(0, 0).clone();
  const Array entries = values.to(kCpu);
  const ElementType type = values.dtype.scalar;
  const Array sum = Array::zeros(ShapeView(values.sizes).subspan(1), type);
  for (std::size_t at = 0; at < sum.nbytes() && values.sizes[0] > 0; at += sum.dtype.itemsize) {
    std::complex<long double> total;
    for (std::int64_t entry = 0; entry < values.sizes[0]; ++entry) {
      const Number part = load_element(type, entries.data + entry * entries.strides[0] + at);
      total += std::complex<long double>(part.real(), part.imag());
    }
    store_element(type, total, sum.data + at);
  }
  return moved_to(sum, values.device);
}

}  // namespace

void check_coo(const Composite& coo) {
  const auto require = [](bool holds, std::string_view otherwise) {
    if (!holds) throw BatchError(fmt::format("invalid sparse COO tensor: {}", otherwise));
  };
  require(coo.parts.size() == 2, "it must have indices and values");
  const Array& indices = coo.parts[0];
  const Array& values = coo.parts[1];
  require(indices.dtype.scalar == ElementType::kInt64 && indices.rank() == 2,
          "its indices must be a matrix of int64");
  require(!is_empty_yet_huge(indices), "its indices are empty, yet have a huge dim");
  require(values.dtype.numpy.empty(), "its values have a dtype that only NumPy has");
  require(values.rank() > 0 && values.sizes[0] == indices.sizes[1],
          "it must have a value for each index");
  const std::int64_t dims = sparse_dims(coo);
  require(dims <= std::ssize(coo.sizes) && std::ranges::equal(ShapeView(coo.sizes).subspan(dims),
                                                              ShapeView(values.sizes).subspan(1)),
          "its parts do not have its dims");
  const IndexReader reader(coo);
  for (std::int64_t dim = 0; dim < dims; ++dim) {
    for (std::int64_t entry = 0; entry < entry_count(coo); ++entry) {
      const std::int64_t index = reader.at(dim, entry);
      if (index >= 0 && index < coo.sizes[dim]) continue;
      require(false,
              fmt::format("dim {} has size {}, and the index {}", dim, coo.sizes[dim], index));
    }
  }
}

// A sparse dim grows for free. Along a dense one, each piece's values lie among zeros.
Composite join_coo(std::span<const CooPiece> pieces, ShapeView sizes,
                   std::optional<std::int64_t> stacked_dim) {
  const Composite& first = *pieces.front().coo;
  const bool stacks_dense = stacked_dim > sparse_dims(first);
  const std::int64_t dims = sparse_dims(first) + (stacked_dim && !stacks_dense ? 1 : 0);
  Shape shape(sizes.subspan(dims));
  shape.insert(shape.begin(), 0);
  std::size_t filled = 0;
  for (const CooPiece& piece : pieces) {
    shape[0] += entry_count(*piece.coo);
    filled += piece.coo->parts[1].nbytes();
  }
  Array values = array_to_fill(first.parts[1].dtype, shape, first.parts[1].device);
  CopyPlan plan;
  if (filled < values.nbytes()) {
    plan.add_run(values.device, values.data, nullptr, static_cast<std::int64_t>(values.nbytes()));
    plan.run();
  }
  std::int64_t start = 0;
  for (const auto& [coo, origin] : pieces) {
    const Array& source = coo->parts[1];
    if (source.nbytes() > 0) {
      Array target = values.narrow(0, start, entry_count(*coo));
      for (std::int64_t dim = 1; dim < target.rank(); ++dim) {
        target.data += origin[dims + dim - 1] * target.strides[dim];
      }
      plan.add(stacks_dense ? target.select(*stacked_dim - dims + 1, 0) : target, source);
    }
    start += entry_count(*coo);
  }
  plan.run();
  Array indices = join_indices(pieces, dims, stacked_dim.value_or(dims), shape[0]);
  return {CompositeKind::kCoo, false, Shape(sizes), {std::move(indices), std::move(values)}};
}

Composite narrow_coo(const Composite& coo, std::int64_t dim, std::int64_t start,
                     std::int64_t length, ArrayDevice device) {
  Composite part{CompositeKind::kCoo, coo.coalesced, coo.sizes, {}};
  part.sizes[dim] = length;
  const std::int64_t dims = sparse_dims(coo);
  const Array& values = coo.parts[1];
  if (dim >= dims) {
    part.parts = {coo.parts[0].to(kCpu), values.narrow(dim - dims + 1, start, length).to(device)};
    return part;
  }
  const IndexReader indices(coo);
  std::vector<std::int64_t> kept;
  for (std::int64_t entry = 0; entry < entry_count(coo); ++entry) {
    const std::int64_t index = indices.at(dim, entry);
    if (index >= start && index < start + length) kept.push_back(entry);
  }
  const Array kept_indices = empty_indices(dims, std::ssize(kept));
  auto* next = reinterpret_cast<std::int64_t*>(kept_indices.data);
  for (std::int64_t each = 0; each < dims; ++each) {
    const std::int64_t offset = each == dim ? start : 0;
    for (const std::int64_t entry : kept) *next++ = indices.at(each, entry) - offset;
  }
  Shape shape = values.sizes;
  shape[0] = std::ssize(kept);
  const Array kept_values = array_to_fill(values.dtype, shape, values.device);
  CopyPlan plan;
  for (std::int64_t first = 0, count = 0; first < shape[0]; first += count) {
    count = 1;  // Entries that follow each other take one copy.
    while (first + count < shape[0] && kept[first + count] == kept[first] + count) ++count;
    plan.add(kept_values.narrow(0, first, count), values.narrow(0, kept[first], count));
  }
  plan.run();
  part.parts = {kept_indices, moved_to(kept_values, device)};
  return part;
}

Leaf select_coo(const Composite& coo, std::int64_t row) {
  Composite part = narrow_coo(coo, 0, row, 1, coo.parts[1].device);
  const std::int64_t dims = sparse_dims(coo);
  if (dims == 1) return sum_of_entries(part.parts[1]);
  part.sizes.erase(part.sizes.begin());
  Array& shrunk = part.parts[dims == 0 ? 1 : 0];
  shrunk = (dims == 0 ? shrunk.select(1, 0) : shrunk.narrow(0, 1, dims - 1)).clone();
  return part;
}

}  // namespace oxcart
