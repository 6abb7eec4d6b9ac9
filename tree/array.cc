#include "oxcart/tree/array.h"

#include <algorithm>
#include <utility>

#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/torch_bridge.h"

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

Array Array::in(ArrayKind kind, DType dtype, ShapeView sizes, Buffer buffer, Device device) {
  const char* const data = buffer.data();
  Array array = over(kind, std::move(dtype), sizes, data, std::move(buffer));
  array.device = device;
  return array;
}

Array Array::empty(ArrayKind kind, DType dtype, ShapeView sizes, Device device) {
  const std::size_t nbytes = checked_nbytes(sizes, dtype.itemsize);
  Buffer buffer = device.is_cpu() ? Buffer::allocate(nbytes) : allocate_on_device(nbytes, device);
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
  CopyPlan plan;
  plan.add(copy, *this);
  plan.run();
  return copy;
}

Array Array::to(Device target) const {
  const Array dense = is_contiguous() ? *this : clone();
  Array copy = empty(kind, dtype, sizes, target);
  bytes_of(copy).copy_(bytes_of(dense));
  return copy;
}

}  // namespace oxcart
