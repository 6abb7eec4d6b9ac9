#pragma once

#include <cstdint>
#include <optional>

#include "oxcart/tree/array.h"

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
std::optional<DataType> code_of(ScalarType type);
/// Nothing unless it is the host or a GPU.
std::optional<Device> device_of(Location location);
/// A view of the elements, which are taken to be of `dtype`, on `device`.
Array view_of(const Tensor& tensor, DType dtype, Device device);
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

}  // namespace oxcart
