#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "oxcart/tree/array.h"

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
  std::string kind_name() const;

  CompositeKind kind = CompositeKind::kCoo;
  bool coalesced = false;
  Shape sizes;
  std::vector<Array> parts;
};

/// Whether a sparse tensor's indices hold no data, yet claim a huge dim. To join or validate them
/// would take memory in proportion to that dim.
bool is_empty_yet_huge(const Array& indices);

}  // namespace oxcart
