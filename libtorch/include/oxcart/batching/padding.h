#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "oxcart/batching/raggedness.h"
#include "oxcart/libtorch/install_batching.h"
#include "oxcart/tree/errors.h"

// Between items of different sizes and one padded tensor, on the CPU or on CUDA. Dense tensors pass
// gradients. Input that does not fit together throws `BatchError`, which names the item.

namespace oxcart {

struct Padded {
  /// The same raggedness on other data, such as a model's output for `data`.
  Padded like(at::Tensor other) const;
  std::vector<at::Tensor> unpad() const;

  at::Tensor data;
  at::Tensor mask;   ///< True on real elements. It has `form.mask_rank()` dims.
  at::Tensor sizes;  ///< int64 `[B, dims]`, on the CPU.
  Raggedness form;
};

struct PadOptions {
  Pad pad{};
  std::int64_t batch_dim = 0;
  std::optional<c10::Device> device{};  ///< Of the result. The items', if not given.
};

/// Sparse items give sparse data. No items give the default dtype, and size 0 on every dim.
Padded pad(at::TensorList items, const PadOptions& options = {});
/// The data alone.
at::Tensor pad_without_mask(at::TensorList items, const PadOptions& options = {});

/// Pads every dim with zeros. The mask has `mask_dim` dims or, with none given, the fewest that
/// tell real elements from padding.
std::pair<at::Tensor, at::Tensor> to_tensor_mask(at::TensorList items,
                                                 std::optional<std::int64_t> mask_dim = {});

// `sizes` is `[B]` or `[B, dims]`. If it is on a device, reading it waits for that device.

/// The items are views of one new buffer.
std::vector<at::Tensor> unpad(const at::Tensor& data, const at::Tensor& sizes,
                              const Raggedness& form = {});
/// The items, joined along their one ragged dim.
at::Tensor unpad_packed(const at::Tensor& data, const at::Tensor& sizes,
                        const Raggedness& form = {});
/// A nested tensor of the strided layout.
at::Tensor unpad_nested(const at::Tensor& data, const at::Tensor& sizes,
                        const Raggedness& form = {});
/// The inverse of `to_tensor_mask`. `sizes` is `[B, item rank]`.
at::Tensor from_padded_tensor(const at::Tensor& data, const at::Tensor& sizes);

}  // namespace oxcart
