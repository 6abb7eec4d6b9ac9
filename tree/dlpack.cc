#include "oxcart/tree/dlpack.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "oxcart/tree/errors.h"

namespace oxcart {
namespace dlpack {
namespace {

struct CodedType {
  ElementType scalar;
  DataType code;
};

constexpr std::uint8_t kInt = 0;
constexpr std::uint8_t kUInt = 1;
constexpr std::uint8_t kFloat = 2;
constexpr std::uint8_t kBFloat = 4;
constexpr std::uint8_t kComplex = 5;
constexpr std::uint8_t kBool = 6;

// The commonest come first.
constexpr auto kCodedTypes = std::to_array<CodedType>({
    {ElementType::kFloat32, {kFloat, 32, 1}},     {ElementType::kInt64, {kInt, 64, 1}},
    {ElementType::kUInt8, {kUInt, 8, 1}},         {ElementType::kBool, {kBool, 8, 1}},
    {ElementType::kFloat16, {kFloat, 16, 1}},     {ElementType::kBFloat16, {kBFloat, 16, 1}},
    {ElementType::kFloat64, {kFloat, 64, 1}},     {ElementType::kInt32, {kInt, 32, 1}},
    {ElementType::kInt16, {kInt, 16, 1}},         {ElementType::kInt8, {kInt, 8, 1}},
    {ElementType::kUInt16, {kUInt, 16, 1}},       {ElementType::kUInt32, {kUInt, 32, 1}},
    {ElementType::kUInt64, {kUInt, 64, 1}},       {ElementType::kComplex32, {kComplex, 32, 1}},
    {ElementType::kComplex64, {kComplex, 64, 1}}, {ElementType::kComplex128, {kComplex, 128, 1}},
    {ElementType::kFloat8E4M3Fn, {10, 8, 1}},     {ElementType::kFloat8E4M3Fnuz, {11, 8, 1}},
    {ElementType::kFloat8E5M2, {12, 8, 1}},       {ElementType::kFloat8E5M2Fnuz, {13, 8, 1}},
    {ElementType::kFloat8E8M0Fnu, {14, 8, 1}},
});

struct Export {
  ManagedTensor managed;
  Shape sizes;
  Shape strides;
  Buffer buffer;
};

}  // namespace

std::optional<DataType> code_of(ElementType type) {
  const auto* found = std::ranges::find(kCodedTypes, type, &CodedType::scalar);
  return found != kCodedTypes.end() ? std::optional(found->code) : std::nullopt;
}

std::optional<ArrayDevice> device_of(Location location) {
  switch (location.device_type) {
    case DeviceKind::kCpu:
    case DeviceKind::kCudaHost:
      return kCpu;
    case DeviceKind::kCuda:
    case DeviceKind::kRocm:  // Torch calls such a device CUDA too.
      return ArrayDevice(ArrayDeviceType::kCuda, location.device_id);
  }
  return std::nullopt;
}

Array view_of(const Tensor& tensor, DType dtype, ArrayDevice device) {
  Array array = Array::over(ArrayKind::kTensor, std::move(dtype),
                            std::span(tensor.shape, static_cast<std::size_t>(tensor.ndim)),
                            static_cast<char*>(tensor.data) + tensor.byte_offset);
  array.device = device;
  if (tensor.strides == nullptr) return array;
  for (std::int32_t dim = 0; dim < tensor.ndim; ++dim) {
    array.strides[dim] = tensor.strides[dim] * array.dtype.itemsize;
  }
  return array;
}

Array view_of(const Tensor& tensor) {
  const auto* type = std::ranges::find(kCodedTypes, tensor.dtype, &CodedType::code);
  if (type == kCodedTypes.end()) {
    throw EncodeError(fmt::format("no dtype has the DLPack code {}, with {} bits and {} lanes",
                                  tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes));
  }
  const std::optional<ArrayDevice> device = device_of(tensor.device);
  if (!device) {
    throw EncodeError(fmt::format("the DLPack device type {} is neither the CPU nor a CUDA GPU",
                                  static_cast<int>(tensor.device.device_type)));
  }
  if (tensor.ndim < 0) throw EncodeError(fmt::format("a DLTensor has {} dims", tensor.ndim));
  DType dtype = DType::of(type->scalar);
  checked_nbytes(std::span(tensor.shape, static_cast<std::size_t>(tensor.ndim)), dtype.itemsize);
  return view_of(tensor, std::move(dtype), *device);
}

}  // namespace dlpack

dlpack::ManagedTensor* to_dlpack(const Array& array) {
  using dlpack::DeviceKind;
  using dlpack::Export;
  const std::optional<dlpack::DataType> code = dlpack::code_of(array.dtype.scalar);
  if (!code) throw EncodeError("DLPack has no dtype like " + array.dtype.name());

  auto owner = std::make_unique_for_overwrite<Export>();
  owner->sizes = array.sizes;
  owner->strides = array.strides;
  owner->buffer = array.buffer;
  for (std::int64_t& stride : owner->strides) {
    if (stride % array.dtype.itemsize != 0) {
      throw EncodeError(fmt::format("a stride of {} bytes does not fit elements of {}", stride,
                                    array.dtype.name()));
    }
    stride /= array.dtype.itemsize;
  }
  const dlpack::Location location{array.device.is_cpu() ? DeviceKind::kCpu : DeviceKind::kCuda,
                                  std::max(array.device.index(), 0)};
  owner->managed.flags = 0;
  owner->managed.manager_ctx = owner.get();
  owner->managed.deleter = [](dlpack::ManagedTensor* self) {
    delete static_cast<Export*>(self->manager_ctx);
  };
  owner->managed.dl_tensor = {array.data,
                              location,
                              static_cast<std::int32_t>(array.rank()),
                              *code,
                              owner->sizes.data(),
                              owner->strides.data(),
                              0};
  return &owner.release()->managed;
}

}  // namespace oxcart
