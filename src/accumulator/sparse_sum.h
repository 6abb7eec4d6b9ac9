#pragma once

#include <span>

#include "oxcart/tree/tree.h"

namespace oxcart {

/// The sum of one or more COO tensors of floats, which may be on any device. It is coalesced, on
/// the host, in float32 at least, and shares no memory with them. Throws `BatchError` unless they
/// have the same sizes and the same number of sparse dims.
Composite sparse_sum(std::span<const Composite> terms);

/// Of a COO tensor. Throws `EncodeError` if its parts do not fit together.
const Array& values_of(const Composite& sparse);

}  // namespace oxcart
