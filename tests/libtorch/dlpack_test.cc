// Oxcart declares DLPack's structs itself. They must lie in memory as those of torch's header do.

#include "oxcart/tree/dlpack.h"

#include <ATen/DLConvertor.h>
#include <ATen/dlpack.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "oxcart/tree/dtype.h"

namespace oxcart {
namespace {

static_assert(dlpack::Version().major == DLPACK_MAJOR_VERSION);
static_assert(static_cast<int>(dlpack::DeviceKind::kCpu) == kDLCPU);
static_assert(static_cast<int>(dlpack::DeviceKind::kCuda) == kDLCUDA);
static_assert(static_cast<int>(dlpack::DeviceKind::kCudaHost) == kDLCUDAHost);
static_assert(static_cast<int>(dlpack::DeviceKind::kRocm) == kDLROCM);

#define EXPECT_SAME_PLACE(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(dlpack::Ours, ours) == offsetof(Theirs, theirs)); \
  static_assert(sizeof(dlpack::Ours::ours) == sizeof(Theirs::theirs))

static_assert(sizeof(dlpack::Tensor) == sizeof(DLTensor));
EXPECT_SAME_PLACE(Location, device_id, DLDevice, device_id);
EXPECT_SAME_PLACE(DataType, bits, DLDataType, bits);
EXPECT_SAME_PLACE(DataType, lanes, DLDataType, lanes);
EXPECT_SAME_PLACE(Tensor, device, DLTensor, device);
EXPECT_SAME_PLACE(Tensor, ndim, DLTensor, ndim);
EXPECT_SAME_PLACE(Tensor, dtype, DLTensor, dtype);
EXPECT_SAME_PLACE(Tensor, shape, DLTensor, shape);
EXPECT_SAME_PLACE(Tensor, strides, DLTensor, strides);
EXPECT_SAME_PLACE(Tensor, byte_offset, DLTensor, byte_offset);
EXPECT_SAME_PLACE(ManagedTensor, manager_ctx, DLManagedTensorVersioned, manager_ctx);
EXPECT_SAME_PLACE(ManagedTensor, deleter, DLManagedTensorVersioned, deleter);
EXPECT_SAME_PLACE(ManagedTensor, flags, DLManagedTensorVersioned, flags);
EXPECT_SAME_PLACE(ManagedTensor, dl_tensor, DLManagedTensorVersioned, dl_tensor);
static_assert(offsetof(dlpack::ExchangeApi, older) == offsetof(DLPackExchangeAPIHeader, prev_api));
EXPECT_SAME_PLACE(ExchangeApi, borrow, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
EXPECT_SAME_PLACE(ExchangeApi, import_managed, DLPackExchangeAPI,
                  managed_tensor_to_py_object_no_sync);

#undef EXPECT_SAME_PLACE

TEST(DLPackCodes, AreThoseThatTorchReads) {
  int count = 0;
  for (std::uint8_t value = 0; value < static_cast<std::uint8_t>(ElementType::kUndefined);
       ++value) {
    const std::optional<dlpack::DataType> code = dlpack::code_of(static_cast<ElementType>(value));
    if (!code) continue;
    ++count;
    const DLDataType theirs{code->code, code->bits, code->lanes};
    EXPECT_EQ(static_cast<int>(at::toScalarType(theirs)), value);
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace oxcart
