#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <span>
#include <string>

#include "oxcart/base/inlined_vector.h"

namespace oxcart {

inline constexpr std::size_t kMaxRank = 64;

/// Sizes or strides, one for each dim.
using Shape = InlinedVector<std::int64_t, 5>;

/// A `Shape`, a vector or a list in braces, as a function's parameter.
struct ShapeView : std::span<const std::int64_t> {
  using span::span;
  ShapeView(span numbers) : span(numbers) {}
  ShapeView(std::initializer_list<std::int64_t> numbers) : span(numbers.begin(), numbers.size()) {}

  friend bool operator==(ShapeView a, ShapeView b) { return std::ranges::equal(a, b); }
};

/// The number of elements in an array of those sizes.
inline std::int64_t element_count(ShapeView sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

/// The bytes of a contiguous array. Throws `EncodeError` if the sizes overflow.
std::size_t checked_nbytes(ShapeView sizes, std::int64_t itemsize);

/// Like "(2, 3)".
std::string describe(ShapeView sizes);

}  // namespace oxcart
