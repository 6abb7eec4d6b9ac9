#include "oxcart/batching/detail/array.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/detail/bytes.h"

namespace oxcart {
namespace {

Array view_of(const at::TensorBase& tensor) {
  Array array;
  array.dtype.scalar = tensor.scalar_type();
  array.dtype.itemsize = static_cast<std::int64_t>(tensor.itemsize());
  array.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  array.device = tensor.device();
  array.storage = tensor.storage();
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  std::int64_t reach = tensor.storage_offset() + 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    array.sizes.push_back(sizes[dim]);
    array.strides.push_back(strides[dim] * array.dtype.itemsize);
    reach += (sizes[dim] - 1) * strides[dim];
  }
  // Sharded training frees a parameter's memory by shrinking its storage.
  if (tensor.numel() > 0 &&
      std::cmp_greater(reach * array.dtype.itemsize, array.storage.nbytes())) {
    throw EncodeError("its storage has been freed or shrunk");
  }
  return array;
}

}  // namespace

std::string DType::name() const {
  return numpy.empty() ? std::string(c10::getDtypeNames(scalar).first) : numpy;
}

Array Array::of(const at::TensorBase& tensor) {
  if (!tensor.is_cpu() && !tensor.is_cuda()) return of(at::Tensor(tensor).detach().cpu());
  if (tensor.key_set().has(c10::DispatchKey::Functionalize)) {
    throw EncodeError("a tensor inside torch.func.functionalize has no data of its own");
  }
  if (tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor()) {
    const at::Tensor lazy = at::Tensor(tensor).detach();
    return of(lazy._is_zerotensor() ? lazy.clone() : lazy.resolve_conj().resolve_neg());
  }
  return view_of(tensor);
}

Array Array::over(ArrayKind kind, DType dtype, c10::IntArrayRef sizes, const char* data,
                  c10::Storage storage) {
  Array array{
      kind,      std::move(dtype),  Shape(sizes), Shape(sizes.size()), const_cast<char*>(data),
      c10::kCPU, std::move(storage)};
  std::int64_t stride = array.dtype.itemsize;
  for (std::int64_t dim = array.rank() - 1; dim >= 0; --dim) {
    array.strides[dim] = stride;
    stride *= sizes[dim];
  }
  return array;
}

Array Array::in(ArrayKind kind, DType dtype, c10::IntArrayRef sizes, c10::Storage storage) {
  const auto* data = static_cast<const char*>(storage.data());
  Array array = over(kind, std::move(dtype), sizes, data, std::move(storage));
  array.device = array.storage.device();
  return array;
}

Array Array::empty(ArrayKind kind, DType dtype, c10::IntArrayRef sizes, c10::Device device) {
  const auto nbytes = static_cast<std::int64_t>(checked_nbytes(sizes, dtype.itemsize));
  return in(kind, std::move(dtype), sizes,
            device.is_cpu() ? c10::Storage(c10::Storage::use_byte_size_t{}, nbytes,
                                           c10::GetCPUAllocator(), /*resizable=*/true)
                            : at::empty({nbytes}, at::dtype(c10::kByte).device(device)).storage());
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

Array Array::to(c10::Device target) const {
  const Array dense = is_contiguous() ? *this : clone();
  Array copy = empty(kind, dtype, sizes, target);
  at::Tensor(copy.bytes()).copy_(dense.bytes());
  return copy;
}

at::TensorBase Array::bytes() const {
  const auto size = static_cast<std::int64_t>(nbytes());
  if (storage) {
    // On the storage itself, by which torch's pinned allocator knows of a transfer in flight.
    Array flat = over(ArrayKind::kTensor, DType::of(c10::kByte), size, data, storage);
    flat.device = device;
    return flat.tensor();
  }
  const at::TensorOptions options = at::dtype(c10::kByte).device(device);
  return at::for_blob(data, size).options(options).target_device(device).make_tensor();
}

at::TensorBase Array::tensor() const {
  if (!dtype.numpy.empty()) throw EncodeError("torch has no dtype like " + dtype.numpy);
  if (!storage || !is_contiguous()) return clone().tensor();
  at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      c10::Storage(storage),
      c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA),
      c10::scalarTypeToTypeMeta(dtype.scalar));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (nbytes() > 0 && data != storage.data()) {
    tensor.unsafeGetTensorImpl()->set_storage_offset(
        (data - static_cast<const char*>(storage.data())) / dtype.itemsize);
  }
  return tensor;
}

std::size_t checked_nbytes(c10::IntArrayRef sizes, std::int64_t itemsize) {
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

c10::Storage adopt_storage(void* data, std::size_t nbytes, void* context, void (*release)(void*)) {
  return {c10::Storage::use_byte_size_t{}, nbytes,
          c10::DataPtr(data, context, release, c10::Device(c10::kCPU)), c10::GetCPUAllocator(),
          /*resizable=*/true};
}

std::string describe(c10::IntArrayRef sizes) {
  return fmt::format("({}{})", fmt::join(sizes, ", "), sizes.size() == 1 ? "," : "");
}

}  // namespace oxcart
