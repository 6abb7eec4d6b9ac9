#include "accumulator/sparse_sum.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "groups/collectives/arithmetic.h"
#include "groups/collectives/element_loops.h"
#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

// The entries of all the terms, one after the other.
struct SparseEntries {
  void append(const Composite& term, ElementType type) {
    const Array indices = dense_on(kCpu, term.parts[0]);
    const std::span numbers = indices.elements<std::int64_t>();
    const Array& values = kept.emplace_back(as_type(dense_on(kCpu, term.parts[1]), type));
    for (std::int64_t entry = 0; entry < indices.sizes[1]; ++entry) {
      for (std::int64_t dim = 0; dim < dims; ++dim) {
        positions.push_back(numbers[dim * indices.sizes[1] + entry]);
      }
      rows.push_back(values.data + entry * row_bytes);
    }
  }

  std::span<const std::int64_t> position(std::size_t entry) const {
    return std::span(positions).subspan(entry * dims, dims);
  }

  // The entries by position. Those of one position keep their order.
  std::vector<std::size_t> sorted() const {
    std::vector<std::size_t> order(rows.size());
    for (std::size_t entry = 0; entry < order.size(); ++entry) order[entry] = entry;
    std::ranges::stable_sort(order, [this](std::size_t a, std::size_t b) {
      return std::ranges::lexicographical_compare(position(a), position(b));
    });
    return order;
  }

  std::int64_t dims;
  std::int64_t row_bytes;
  std::vector<std::int64_t> positions{};
  std::vector<char*> rows{};
  std::vector<Array> kept{};
};

}  // namespace

const Array& values_of(const Composite& sparse) {
  const auto fits = [&sparse](const Array& indices, const Array& values) {
    return indices.dtype.scalar == ElementType::kInt64 && indices.rank() == 2 &&
           !is_empty_yet_huge(indices) && indices.sizes[0] <= std::ssize(sparse.sizes) &&
           is_inexact(values) && values.rank() > 0 && values.sizes[0] == indices.sizes[1] &&
           ShapeView(ShapeView(values.sizes).subspan(1)) ==
               ShapeView(ShapeView(sparse.sizes).subspan(indices.sizes[0]));
  };
  if (sparse.kind != CompositeKind::kCoo || sparse.parts.size() != 2 ||
      !fits(sparse.parts[0], sparse.parts[1])) {
    throw EncodeError("a sparse gradient must be a COO tensor of floats, whose parts fit together");
  }
  return sparse.parts[1];
}

Composite sparse_sum(std::span<const Composite> terms) {
  const Composite& first = terms.front();
  const DType dtype = DType::of(sum_type(values_of(first)));
  const ShapeView row_sizes = ShapeView(values_of(first).sizes).subspan(1);
  SparseEntries entries{first.parts[0].sizes[0],
                        static_cast<std::int64_t>(checked_nbytes(row_sizes, dtype.itemsize))};
  for (const Composite& term : terms) {
    if (values_of(term).rank() != values_of(first).rank() ||
        ShapeView(term.sizes) != ShapeView(first.sizes)) {
      throw BatchError(fmt::format("cannot add the gradients {} and {}", describe(Leaf(first)),
                                   describe(Leaf(term))));
    }
    entries.append(term, dtype.scalar);
  }

  const std::vector<std::size_t> order = entries.sorted();
  const auto is_repeat = [&](std::size_t at) {
    return at > 0 &&
           std::ranges::equal(entries.position(order[at]), entries.position(order[at - 1]));
  };
  Shape sizes = values_of(first).sizes;
  sizes[0] = 0;
  for (std::size_t at = 0; at < order.size(); ++at) sizes[0] += is_repeat(at) ? 0 : 1;
  const Array values = Array::empty(ArrayKind::kTensor, dtype, sizes);
  Array indices =
      Array::empty(ArrayKind::kTensor, DType::of(ElementType::kInt64), {entries.dims, sizes[0]});
  const std::span numbers = indices.elements<std::int64_t>();

  Array row = Array::over(ArrayKind::kTensor, dtype, row_sizes, nullptr);
  Array addend = row;
  std::int64_t written = 0;
  for (std::size_t at = 0; at < order.size(); ++at) {
    addend.data = entries.rows[order[at]];
    if (is_repeat(at)) {
      loops::add(row, addend, 1);
      continue;
    }
    row.data = values.data + written * entries.row_bytes;
    std::copy_n(addend.data, entries.row_bytes, row.data);
    for (std::int64_t dim = 0; dim < entries.dims; ++dim) {
      numbers[dim * sizes[0] + written] = entries.position(order[at])[dim];
    }
    ++written;
  }
  return {CompositeKind::kCoo, /*coalesced=*/true, first.sizes, {indices, values}};
}

}  // namespace oxcart
