#pragma once

#include "oxcart/tree/array.h"

namespace oxcart {

/// An array that is about to be written whole. A large one asks for huge pages, since faulting in
/// small ones costs several times what filling them does.
Array array_to_fill(const DType& dtype, ShapeView sizes, ArrayDevice device);

}  // namespace oxcart
