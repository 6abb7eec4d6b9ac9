// Makes arrays from a program's own numbers, and checks the program's access to them.

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "oxcart/tree/array.h"
#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

// A bad shape or type here is the caller's mistake, not a fault of a message.
std::size_t nbytes_for(ShapeView sizes, ElementType type) {
  const std::optional<DType> dtype = DType::of_code(static_cast<std::uint8_t>(type));
  if (!dtype) {
    throw std::invalid_argument(
        fmt::format("no dense dtype has the number {}", static_cast<int>(type)));
  }
  try {
    return checked_nbytes(sizes, dtype->itemsize);
  } catch (const EncodeError& error) {
    throw std::invalid_argument(error.what());
  }
}

}  // namespace

Array Array::zeros(ShapeView sizes, ElementType type) {
  const std::size_t nbytes = nbytes_for(sizes, type);
  Array array = empty(ArrayKind::kTensor, DType::of(type), sizes);
  std::fill_n(array.data, nbytes, 0);
  return array;
}

Array Array::to_hold(std::size_t count, ElementType type, ShapeView sizes) {
  const std::size_t nbytes = nbytes_for(sizes, type);
  if (std::cmp_not_equal(element_count(sizes), count)) {
    throw std::invalid_argument(fmt::format("an array of shape {} has {} elements, not {}",
                                            describe(sizes), element_count(sizes), count));
  }
  return in(ArrayKind::kTensor, DType::of(type), sizes, Buffer::allocate(nbytes));
}

std::size_t Array::checked_count(ElementType type) const {
  if (dtype.scalar != type) {
    const std::string held = dtype.itemsize == 0 && dtype.numpy.empty() ? "nothing" : dtype.name();
    throw std::invalid_argument(
        fmt::format("this array holds {}, not {}", held, DType::of(type).name()));
  }
  if (!device.is_cpu()) {
    throw std::invalid_argument(
        fmt::format("this array is on {}, not on the CPU; use to_vector", device.str()));
  }
  if (!is_contiguous()) throw std::invalid_argument("this array is not contiguous; clone it first");
  return element_count(sizes);
}

Array Array::dense_on_host() const {
  if (!device.is_cpu()) return to(kCpu);
  return is_contiguous() ? *this : clone();
}

}  // namespace oxcart
