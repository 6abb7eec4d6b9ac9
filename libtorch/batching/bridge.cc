#include "oxcart/libtorch/bridge.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

Array view_of(const at::TensorBase& tensor) {
  Array array;
  array.dtype.scalar = static_cast<ElementType>(tensor.scalar_type());
  array.dtype.itemsize = static_cast<std::int64_t>(tensor.itemsize());
  array.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  array.device = tensor.device();
  array.buffer = buffer_of(tensor.storage());
  const ShapeView sizes = tensor.sizes();
  const ShapeView strides = tensor.strides();
  std::int64_t reach = tensor.storage_offset() + 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    array.sizes.push_back(sizes[dim]);
    array.strides.push_back(strides[dim] * array.dtype.itemsize);
    reach += (sizes[dim] - 1) * strides[dim];
  }
  // Sharded training frees a parameter's memory by shrinking its storage.
  if (tensor.numel() > 0 && std::cmp_greater(reach * array.dtype.itemsize, array.buffer.size())) {
    throw EncodeError("its storage has been freed or shrunk");
  }
  return array;
}

c10::Device torch_device(ArrayDevice device) {
  if (device.is_cpu()) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.index())};
}

void release_buffer(void* buffer) { delete static_cast<Buffer*>(buffer); }

// Torch's own storage where there is one, since its allocators know their blocks by that. A tensor
// on any other can still be resized.
c10::Storage storage_of(const Buffer& buffer, ArrayDevice device) {
  if (const auto* storage = buffer.owner<c10::Storage>()) return *storage;
  return {c10::Storage::use_byte_size_t{}, buffer.size(),
          c10::DataPtr(buffer.data(), new Buffer(buffer), release_buffer, torch_device(device)),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

}  // namespace

Buffer buffer_of(const c10::Storage& storage) {
  if (const auto* own = storage.data_ptr().cast_context<Buffer>(release_buffer)) return *own;
  return Buffer::adopt(const_cast<void*>(storage.data()), storage.nbytes(), storage);
}

Array array_of(const at::TensorBase& tensor) {
  if (!tensor.is_cpu() && !tensor.is_cuda()) return array_of(at::Tensor(tensor).detach().cpu());
  if (tensor.key_set().has(c10::DispatchKey::Functionalize)) {
    throw EncodeError("a tensor inside torch.func.functionalize has no data of its own");
  }
  if (tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor()) {
    const at::Tensor lazy = at::Tensor(tensor).detach();
    return array_of(lazy._is_zerotensor() ? lazy.clone() : lazy.resolve_conj().resolve_neg());
  }
  return view_of(tensor);
}

at::Tensor tensor_of(const Array& array) {
  if (!array.dtype.numpy.empty()) throw EncodeError("torch has no dtype like " + array.dtype.numpy);
  if (static_cast<int>(array.dtype.scalar) >= static_cast<int>(c10::ScalarType::Undefined)) {
    throw EncodeError("this libtorch has no dtype like " + array.dtype.name());
  }
  if (!array.buffer || !array.is_contiguous()) return tensor_of(array.clone());
  at::TensorBase tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      storage_of(array.buffer, array.device),
      c10::DispatchKeySet(array.device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA),
      c10::scalarTypeToTypeMeta(static_cast<c10::ScalarType>(array.dtype.scalar)));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(array.sizes);
  if (array.nbytes() > 0 && array.data != array.buffer.data()) {
    tensor.unsafeGetTensorImpl()->set_storage_offset((array.data - array.buffer.data()) /
                                                     array.dtype.itemsize);
  }
  return tensor;
}

}  // namespace oxcart
