#pragma once

#include "oxcart/tree/array.h"

namespace oxcart {

/// Whether a cast to `type` keeps the array's numbers. A float need only read the same: float32
/// holds 0.1. It may wait for a GPU that holds them.
bool survives_cast(const Array& array, ElementType type);

}  // namespace oxcart
