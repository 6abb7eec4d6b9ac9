#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "oxcart/tree/tree.h"

namespace oxcart {

/// One argument of a replay's method: the subtree at `node`.
struct ReplayArgument {
  const Tree& tree;
  std::size_t node = 0;
};

template <typename T>
struct Numbers {
  Shape shape;
  std::vector<T> values;  ///< In row-major order.
};

/// A contiguous array on the host, from an array, a number or lists of numbers. Plain floats keep
/// their 64 bits. Throws `std::invalid_argument`, which starts with `name`.
Array read_array(ReplayArgument argument, std::string_view name);

/// Likewise, as `double` or `std::int64_t`. It is a copy, since a sender can still write to an
/// array in shared memory after it has been checked.
template <typename T>
Numbers<T> read_numbers(ReplayArgument argument, std::string_view name);

}  // namespace oxcart
