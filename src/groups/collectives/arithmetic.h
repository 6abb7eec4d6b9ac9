#pragma once

#include <span>

#include "oxcart/tree/tree.h"

// Arithmetic on whole arrays, of any strides and on any device. Large arrays on the host are split
// between threads. Those on a GPU go to the `TensorArithmetic`.

namespace oxcart {

/// Whether the elements are floats or complex numbers.
bool is_inexact(const Array& array);
/// The type in which such gradients are summed: theirs, but float32 or complex64 at least.
ElementType sum_type(const Array& array);

/// Contiguous, aligned and on `device`. It is the array itself if that is so already.
Array dense_on(ArrayDevice device, const Array& array);
/// Likewise, and cast to `type`. On the host, a real number is rounded once.
Array as_type(const Array& array, ElementType type);
/// A contiguous array's memory, as one dim of `type`.
Array flat_view(const Array& array, ElementType type);

struct Operands {
  /// It is contiguous, owns its memory, and is of float32, float64 or their complex types.
  Array target;
  Array source;
};

// These three throw `std::invalid_argument` if a source's sizes are not its target's.
/// `target = source * factor`, for each pair.
void assign_scaled(std::span<const Operands> pairs, double factor);
/// `target += source * factor`, for each pair.
void add_scaled(std::span<const Operands> pairs, double factor);
void add_scaled(const Array& target, const Composite& sparse, double factor);

/// In place. Each array is like the target of `Operands`.
void divide(std::span<const Array> targets, double divisor);
/// Of inexact arrays.
bool are_finite(std::span<const Array> arrays);
/// Whether they have the same dtype, sizes and bits. So a NaN equals itself.
bool are_identical(const Array& a, const Array& b);

}  // namespace oxcart
