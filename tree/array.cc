#include "oxcart/tree/array.h"

#include <algorithm>
#include <utility>

#include "oxcart/tree/detail/accelerator.h"
#include "oxcart/tree/detail/strided_copy.h"

namespace oxcart {

Array Array::over(ArrayKind kind, DType dtype, ShapeView sizes, const char* data, Buffer buffer) {
  Array array{kind, std::move(dtype), Shape(sizes), Shape(sizes.size()), const_cast<char*>(data),
              kCpu, std::move(buffer)};
  std::int64_t stride = array.dtype.itemsize;
  for (std::int64_t dim = array.rank() - 1; dim >= 0; --dim) {
    array.strides[dim] = stride;
    stride *= sizes[dim];
  }
  return array;
}

Array Array::in(ArrayKind kind, DType dtype, ShapeView sizes, Buffer buffer, ArrayDevice device) {
  const char* const data = buffer.data();
  Array array = over(kind, std::move(dtype), sizes, data, std::move(buffer));
  array.device = device;
  return array;
}

Array Array::empty(ArrayKind kind, DType dtype, ShapeView sizes, ArrayDevice device) {
  const std::size_t nbytes = checked_nbytes(sizes, dtype.itemsize);
  if (device.is_cpu()) return in(kind, std::move(dtype), sizes, Buffer::allocate(nbytes));
  Accelerator& accelerator = Accelerator::get();
  if (!device.has_index()) device = accelerator.open(device);
  Buffer buffer = accelerator.allocate(nbytes, device);
  return in(kind, std::move(dtype), sizes, std::move(buffer), device);
}

std::size_t Array::nbytes() const {
  std::size_t total = dtype.itemsize;
  for (const std::int64_t size : sizes) total *= size;
  return total;
}

bool Array::is_contiguous() const {
  std::int64_t expected = dtype.itemsize;
  for (std::int64_t dim = rank() - 1; dim >= 0; --dim) {
    if (sizes[dim] > 1 && strides[dim] != expected) return nbytes() == 0;
    expected *= sizes[dim];
  }
  return true;
}

Array Array::narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const {
  Array view{kind,   dtype, sizes, strides, nbytes() == 0 ? data : data + start * strides[dim],
             device, {}};
  view.sizes[dim] = length;
  return view;
}

Array Array::select(std::int64_t dim, std::int64_t index) const {
  Array view = narrow(dim, index, 1);
  view.sizes.erase(view.sizes.begin() + dim);
  view.strides.erase(view.strides.begin() + dim);
  return view;
}

Array Array::clone() const {
  Array copy = empty(kind, dtype, sizes, device);
  const auto bytes = static_cast<std::int64_t>(nbytes());
  if (bytes == 0) return copy;
  StridedCopy strided;
  strided.target = copy.data;
  strided.source = data;
  strided.set_layout(sizes, copy.strides, strides, dtype.itemsize);
  if (device.is_cpu()) {
    run_on_host({&strided, 1}, bytes);
  } else {
    Accelerator::get().run({&strided, 1}, device);
  }
  return copy;
}

Array Array::to(ArrayDevice target) const {
  if (target == device) return clone();
  const Array dense = is_contiguous() ? *this : clone();
  Array copy = empty(kind, dtype, sizes, target);
  if (nbytes() > 0) Accelerator::get().copy(copy, dense);
  return copy;
}

}  // namespace oxcart
