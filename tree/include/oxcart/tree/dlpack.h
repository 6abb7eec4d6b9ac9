#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "oxcart/tree/array.h"
#include "oxcart/tree/errors.h"

// The binary interface of DLPack 1.3, by which array libraries share memory. The structs have the
// layouts of the standard's, under names of their own, so that any dlpack.h can be included too.

namespace oxcart::dlpack {

struct Version {
  std::uint32_t major = 1;
  std::uint32_t minor = 3;
};

enum class DeviceKind : std::int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kRocm = 10 };

/// `DLDevice`.
struct Location {
  DeviceKind device_type;
  std::int32_t device_id;
};

/// `DLDataType`.
struct DataType {
  bool operator==(const DataType&) const = default;

  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

/// `DLTensor`.
struct Tensor {
  void* data;
  Location device;
  std::int32_t ndim;
  DataType dtype;
  std::int64_t* shape;
  std::int64_t* strides;  ///< In elements. Null stands for those of a contiguous array.
  std::uint64_t byte_offset;
};

/// `DLManagedTensorVersioned`.
struct ManagedTensor {
  Version version;
  void* manager_ctx;
  void (*deleter)(ManagedTensor* self);
  std::uint64_t flags;
  Tensor dl_tensor;
};

/// `DLPackExchangeAPI`. Its functions need the GIL, wait for no stream, and return 0 or else set a
/// Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void (*allocate)();
  int (*export_managed)(void* object, ManagedTensor** out);
  int (*import_managed)(ManagedTensor* tensor, void** object);
  int (*borrow)(void* object, Tensor* out);
  void (*current_stream)();
};

/// Nothing for a type that has no code.
std::optional<DataType> code_of(ElementType type);
/// Nothing unless it is the host or a GPU.
std::optional<ArrayDevice> device_of(Location location);
/// A view of the elements, which are taken to be of `dtype`, on `device`.
Array view_of(const Tensor& tensor, DType dtype, ArrayDevice device);
/// Throws `EncodeError` for a dtype or a device that arrays do not have.
Array view_of(const Tensor& tensor);

}  // namespace oxcart::dlpack

namespace oxcart {

/// A view of a `DLTensor`, from whichever dlpack.h. It does not keep the memory alive. Throws
/// `EncodeError` for a dtype or a device that arrays do not have.
template <typename AnyDLTensor>
Array from_dlpack(const AnyDLTensor& tensor) {
  const dlpack::Location location{static_cast<dlpack::DeviceKind>(tensor.device.device_type),
                                  tensor.device.device_id};
  return dlpack::view_of({tensor.data,
                          location,
                          tensor.ndim,
                          {tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes},
                          tensor.shape,
                          tensor.strides,
                          tensor.byte_offset});
}

/// Shares the array's buffer until the result's deleter is called, which any thread may do. Throws
/// `EncodeError` for a dtype that has no code, or a stride that is no whole number of elements.
dlpack::ManagedTensor* to_dlpack(const Array& array);

/// Takes over a `DLManagedTensorVersioned` or a `DLManagedTensor`. Its deleter runs on any thread
/// when the array's last copy goes, or at once if this throws.
template <typename AnyManagedTensor>
  requires requires(AnyManagedTensor& managed) { managed.dl_tensor; }
Array from_dlpack(AnyManagedTensor* managed) {
  const auto release = [](AnyManagedTensor* self) {
    if (self->deleter != nullptr) self->deleter(self);
  };
  if (managed == nullptr) throw EncodeError("a DLPack tensor is null");
  std::unique_ptr<AnyManagedTensor, decltype(release)> owner(managed, release);
  if constexpr (requires { managed->version; }) {
    if (managed->version.major != dlpack::Version().major) {
      throw EncodeError("a tensor is of DLPack " + std::to_string(managed->version.major) +
                        ", not of DLPack 1");
    }
  }
  Array array = from_dlpack(managed->dl_tensor);
  array.buffer = Buffer::adopt(array.data, array.nbytes(), std::move(owner));
  return array;
}

/// Like the other `to_dlpack`, as a `DLManagedTensorVersioned` or a `DLManagedTensor`.
template <typename AnyManagedTensor>
AnyManagedTensor* to_dlpack(const Array& array) {
  auto managed = std::make_unique<AnyManagedTensor>();
  dlpack::ManagedTensor* const own = to_dlpack(array);
  if constexpr (requires { managed->version; }) {
    managed->version = {own->version.major, own->version.minor};
  }
  const dlpack::Tensor& from = own->dl_tensor;
  using DeviceCode = decltype(managed->dl_tensor.device.device_type);
  managed->dl_tensor = {
      from.data,       {static_cast<DeviceCode>(from.device.device_type), from.device.device_id},
      from.ndim,       {from.dtype.code, from.dtype.bits, from.dtype.lanes},
      from.shape,      from.strides,
      from.byte_offset};
  managed->manager_ctx = own;
  managed->deleter = [](AnyManagedTensor* self) {
    auto* const held = static_cast<dlpack::ManagedTensor*>(self->manager_ctx);
    held->deleter(held);
    delete self;
  };
  return managed.release();
}

}  // namespace oxcart
