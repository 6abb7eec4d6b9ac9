#include "oxcart/tree/shape.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "oxcart/tree/errors.h"

namespace oxcart {

std::size_t checked_nbytes(ShapeView sizes, std::int64_t itemsize) {
  // Zeros are left out, because the strides of an empty array must not overflow either.
  std::int64_t extent = std::max<std::int64_t>(itemsize, 1);
  bool empty = itemsize == 0;
  for (const std::int64_t size : sizes) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(extent, std::max<std::int64_t>(size, 1), &extent)) {
      throw EncodeError(fmt::format("no array can have the shape {}", describe(sizes)));
    }
  }
  return empty ? 0 : extent;
}

std::string describe(ShapeView sizes) {
  return fmt::format("({}{})", fmt::join(sizes, ", "), sizes.size() == 1 ? "," : "");
}

}  // namespace oxcart
