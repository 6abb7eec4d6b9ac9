#pragma once

#include <cstdint>

#include "oxcart/group.h"
#include "oxcart/tree/array.h"

// Vectorised loops over the elements of arrays on the host. The arrays are contiguous and aligned,
// have equal sizes, and do not overlap. Each operation is rounded by itself, as IEEE 754 says, so
// its result is the same on every machine.

namespace oxcart::loops {

/// Whether `convert` has a loop for the pair. It has for those that reductions and gradients need.
bool can_convert(ElementType from, ElementType to);
void convert(const Array& target, const Array& source);
/// From float64 to float32, on the way to a narrower float. An inexact result gets an odd last bit,
/// so that the second rounding gives what a single one would.
void round_to_odd(const Array& target, const Array& source);

/// For real numbers. Integers wrap, a NaN wins a comparison, and `kMean` adds.
void combine(const Array& target, const Array& source, ReduceOp op);

// These three take float32, float64 and their complex types. The number is rounded to the type.
// A source has its target's dtype, or is of 16-bit floats if that is float32.
void assign(const Array& target, const Array& source, double factor);
void add(const Array& target, const Array& source, double factor);
void divide(const Array& target, double divisor);

/// For floats of 16 bits or more, and their complex types.
bool are_finite(const Array& array);

}  // namespace oxcart::loops
