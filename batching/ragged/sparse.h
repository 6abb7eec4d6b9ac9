#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "oxcart/tree/tree.h"

// Joins and cuts sparse COO tensors, in time and memory that grow with their entries. Values stay
// on their device. Results have their indices on the host, which waits for a GPU that holds them.

namespace oxcart {

/// Throws `BatchError` unless the parts fit the sizes and each other. The rest of this file needs
/// tensors that have passed, or that torch has made.
void check_coo(const Composite& coo);

inline std::int64_t sparse_dims(const Composite& coo) { return coo.parts[0].sizes[0]; }

struct CooPiece {
  const Composite* coo;
  Shape origin;  ///< Of the piece in the result, on each of the result's dims.
};

/// All entries of the pieces, in one tensor of `sizes`. There is at least one piece, and they have
/// one dtype, device and number of sparse dims. The result alone has the dim `stacked_dim`.
Composite join_coo(std::span<const CooPiece> pieces, ShapeView sizes,
                   std::optional<std::int64_t> stacked_dim);

/// A copy, with its values on `device`.
Composite narrow_coo(const Composite& coo, std::int64_t dim, std::int64_t start,
                     std::int64_t length, ArrayDevice device);
/// A copy of one row of dim 0. As in torch, it is dense if that was the only sparse dim.
Leaf select_coo(const Composite& coo, std::int64_t row);

}  // namespace oxcart
