#pragma once

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <string>
#include <vector>

#include "oxcart/batching/detail/array.h"

namespace oxcart {

/// The values are part of the wire format.
enum class CompositeKind : std::uint8_t {
  kCoo,  ///< Indices, values.
  kCsr,  ///< Compressed indices, plain indices, values. Likewise the next three.
  kCsc,
  kBsr,
  kBsc,
  kNested,  ///< A part per item.
  // Only Python composes these two.
  kJagged,     ///< Values, and offsets that cover them. `sizes` holds the ragged dim.
  kQuantized,  ///< Integers, scales, zero points. `sizes` holds the axis, if there is one.
};

/// A tensor that is not dense, as the dense arrays that it is made of.
struct Composite {
  /// Takes a sparse tensor, or a nested one of the strided layout.
  static Composite of(const at::TensorBase& tensor);

  /// Validates a private copy of the indices. Throws `EncodeError`.
  at::TensorBase tensor() const;
  std::string kind_name() const;

  CompositeKind kind = CompositeKind::kCoo;
  bool coalesced = false;
  Shape sizes;
  std::vector<Array> parts;
};

}  // namespace oxcart
