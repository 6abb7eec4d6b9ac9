#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trees.h"

// Between dense arrays and COO tensors, the slow and plain way.

namespace oxcart::test {

/// With an entry for each slice that is not all zeros.
inline Composite to_coo(const Array& dense, std::int64_t sparse_dims = 1) {
  const std::string bytes = contents_of(dense);
  const ShapeView sizes = dense.sizes;
  Shape shape(sizes.subspan(sparse_dims));
  const std::int64_t step = element_count(shape) * dense.dtype.itemsize;
  std::vector<std::int64_t> indices;
  std::string values;
  std::int64_t entries = 0;
  for (std::int64_t slice = 0; slice < element_count(sizes.first(sparse_dims)); ++slice) {
    const std::string own = bytes.substr(slice * step, step);
    if (own.find_first_not_of('\0') == std::string::npos) continue;
    for (std::int64_t dim = 0; dim < sparse_dims; ++dim) {
      const std::int64_t inner = element_count(sizes.first(sparse_dims).subspan(dim + 1));
      indices.push_back(slice / inner % sizes[dim]);
    }
    values += own;
    ++entries;
  }
  shape.insert(shape.begin(), entries);
  return {.sizes = dense.sizes,
          .parts = {transposed(Array::of(indices, {entries, sparse_dims})),
                    Array::over(dense.kind, dense.dtype, shape, values.data()).clone()}};
}

/// Entries that share an index may not both be other than zero in one byte.
inline Array to_dense(const Leaf& sparse) {
  const auto& coo = std::get<Composite>(sparse);
  const std::vector<std::int64_t> indices = coo.parts.at(0).to_vector<std::int64_t>();
  const Array& values = coo.parts.at(1);
  Array dense = Array::zeros(coo.sizes, values.dtype.scalar);
  for (std::int64_t entry = 0; entry < values.sizes[0]; ++entry) {
    Array slice = dense;
    for (std::int64_t dim = 0; dim < coo.parts[0].sizes[0]; ++dim) {
      slice = slice.select(0, indices.at(dim * values.sizes[0] + entry));
    }
    const std::string own = contents_of(values.select(0, entry));
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (own[i] != 0) slice.data[i] = own[i];
    }
  }
  return dense;
}

}  // namespace oxcart::test
