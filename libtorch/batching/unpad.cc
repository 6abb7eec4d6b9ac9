#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_nested_view_from_buffer.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>
#include <string>

#include "checks.h"
#include "dense.h"
#include "oxcart/batching/padding.h"
#include "oxcart/tree/errors.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

RaggedLayout layout_of(const at::Tensor& data, const at::Tensor& sizes, const Raggedness& form) {
  if (const char* why = why_unsupported(data)) throw BatchError(std::string("the data ") + why);
  if (const char* why = why_unsupported(sizes)) throw BatchError(std::string("sizes ") + why);
  if (data.layout() != c10::kStrided) throw BatchError("only dense data can be unpadded");
  const at::Tensor host = sizes.is_cpu() ? sizes : sizes.cpu();
  return RaggedLayout::of(data.sizes(), array_of(host), form);
}

}  // namespace

std::vector<at::Tensor> unpad(const at::Tensor& data, const at::Tensor& sizes,
                              const Raggedness& form) {
  const RaggedLayout layout = layout_of(data, sizes, form);
  // Joined on dim 0 they are contiguous too, and need one view each rather than two.
  const Packing packing = layout.form.dims == Shape{0} ? Packing::kJoined : Packing::kFlat;
  return split_packed(pack(data, layout, packing), layout, packing);
}

at::Tensor unpad_packed(const at::Tensor& data, const at::Tensor& sizes, const Raggedness& form) {
  return pack(data, layout_of(data, sizes, form), Packing::kJoined);
}

at::Tensor unpad_nested(const at::Tensor& data, const at::Tensor& sizes, const Raggedness& form) {
  const RaggedLayout layout = layout_of(data, sizes, form);
  if (layout.rows() == 0) {
    return at::_nested_tensor_from_tensor_list({}, data.scalar_type(), {}, data.device(), {});
  }
  Shape item = layout.slot_shape();
  const std::int64_t rank = std::ssize(item);
  const at::Tensor shapes = at::empty({layout.rows(), rank}, c10::kLong);
  const at::Tensor strides = at::empty({layout.rows(), rank}, c10::kLong);
  const at::Tensor offsets = at::empty({layout.rows()}, c10::kLong);
  for (std::int64_t row = 0, offset = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    std::int64_t stride = 1;
    for (std::int64_t dim = rank - 1; dim >= 0; stride *= item[dim--]) {
      shapes.data_ptr<std::int64_t>()[row * rank + dim] = item[dim];
      strides.data_ptr<std::int64_t>()[row * rank + dim] = stride;
    }
    offsets.data_ptr<std::int64_t>()[row] = std::exchange(offset, offset + stride);
  }
  return at::_nested_view_from_buffer(pack(data, layout, Packing::kFlat), shapes, strides, offsets);
}

at::Tensor from_padded_tensor(const at::Tensor& data, const at::Tensor& sizes) {
  Raggedness form{.dims = Shape(std::max<std::int64_t>(data.dim() - 1, 0))};
  std::iota(form.dims.begin(), form.dims.end(), 0);
  return unpad_nested(data, sizes, form);
}

std::vector<at::Tensor> Padded::unpad() const { return oxcart::unpad(data, sizes, form); }

}  // namespace oxcart
