#include "oxcart/batching/padding.h"

#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_nested_view_from_buffer.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <numeric>
#include <string>

#include "checks.h"
#include "gradients.h"
#include "oxcart/batching/pad_arrays.h"
#include "oxcart/libtorch/bridge.h"
#include "oxcart/tree/errors.h"
#include "split.h"

namespace oxcart {
namespace {

at::Tensor as_coo(const at::Tensor& sparse) {
  return sparse.is_sparse() ? sparse : sparse.to_sparse();
}

Leaf coo_leaf(const at::Tensor& coo, const at::Tensor& values) {
  return Composite{.sizes = Shape(coo.sizes()),
                   .parts = {array_of(coo._indices()), array_of(values)}};
}

std::vector<Leaf> leaves_of(at::TensorList items) {
  std::vector<Leaf> leaves;
  leaves.reserve(items.size());
  for (const at::Tensor& item : items) {
    if (const char* why = why_unsupported(item)) {
      throw BatchError(c10::str("item ", leaves.size(), " ", why));
    }
    if (item.layout() == c10::kStrided) {
      leaves.emplace_back(array_of(item));
    } else {
      const at::Tensor coo = as_coo(item);
      leaves.push_back(coo_leaf(coo, coo._values()));
    }
  }
  return leaves;
}

at::Tensor coo_tensor(const Composite& coo, const at::Tensor& values) {
  return at::_sparse_coo_tensor_unsafe(tensor_of(coo.parts[0]).to(values.device()), values,
                                       coo.sizes, values.options().layout(c10::kSparse));
}

// It pads the positions of the values, and then looks them up, which autograd can follow.
at::Tensor pad_tracked_sparse(at::TensorList items, const RaggedLayout& layout) {
  std::vector<at::Tensor> values(1);
  std::vector<Leaf> positions;
  std::int64_t next = 1;
  for (const at::Tensor& item : items) {
    const at::Tensor coo = as_coo(item).coalesce();
    const at::Tensor& flat = values.emplace_back(coo.values().flatten());
    const at::Tensor own = at::arange(next, next + flat.numel(), coo._indices().options());
    positions.push_back(coo_leaf(coo, own.view_as(coo._values())));
    next += flat.numel();
  }
  values[0] = values[1].new_zeros({1});  // The padding's position is 0.
  const auto padded = std::get<Composite>(pad_items(positions, layout, {}).data);
  return coo_tensor(padded, at::cat(values).take(tensor_of(padded.parts[1])));
}

// Items that are joined on dim 0 are contiguous too, and need one view each rather than two.
Packing packing_for_views(const RaggedLayout& layout) {
  return layout.form.dims == Shape{0} ? Packing::kJoined : Packing::kFlat;
}

// The views may be written to, which is safe because nothing else holds `packed`.
std::vector<at::Tensor> split_packed(const at::Tensor& packed, const RaggedLayout& layout,
                                     Packing packing) {
  constexpr Split kSplit = &at::Tensor::unsafe_split_with_sizes;
  if (layout.rows() == 0) return {};
  if (packing == Packing::kJoined) {
    return split_in_tree(packed, layout.sizes, layout.form.dims[0], kSplit);
  }
  Shape item = layout.slot_shape();
  std::vector<std::int64_t> elements(layout.rows());
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    elements[row] = element_count(item);
  }
  std::vector<at::Tensor> items = split_in_tree(packed, elements, 0, kSplit);
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    items[row] = items[row].view(item);
  }
  return items;
}

// Padding and packing are each other's gradients.
at::Tensor pack(const at::Tensor& data, const RaggedLayout& layout, Packing packing);

std::vector<at::Tensor> unpad_by(const at::Tensor& data, const RaggedLayout& layout) {
  const Packing packing = packing_for_views(layout);
  return split_packed(pack(data, layout, packing), layout, packing);
}

at::Tensor tensor_of_padded(const Leaf& data, at::TensorList items, const RaggedLayout& layout) {
  const bool tracks = std::ranges::any_of(items, is_tracked);
  if (const auto* coo = std::get_if<Composite>(&data)) {
    return tracks ? pad_tracked_sparse(items, layout) : coo_tensor(*coo, tensor_of(coo->parts[1]));
  }
  at::Tensor dense = tensor_of(std::get<Array>(data));
  if (!tracks) return dense;
  return with_gradient(std::move(dense), items,
                       [layout](const at::Tensor& gradient) { return unpad_by(gradient, layout); });
}

at::Tensor pack(const at::Tensor& data, const RaggedLayout& layout, Packing packing) {
  at::Tensor packed = tensor_of(pack_items(array_of(data), layout, packing));
  if (!is_tracked(data)) return packed;
  return with_gradient(std::move(packed), data, [layout, packing](const at::Tensor& gradient) {
    if (layout.rows() == 0) return std::vector{gradient.new_zeros(layout.shape)};
    const std::vector<at::Tensor> items = split_packed(gradient, layout, packing);
    return std::vector{
        tensor_of_padded(pad_items(leaves_of(items), layout, {}).data, items, layout)};
  });
}

// `choose_rank` gives the mask's rank for the layout, or nothing for no mask.
template <typename ChooseRank>
Padded pad_tensors(at::TensorList items, const PadOptions& options, const ChooseRank& choose_rank) {
  const std::vector<Leaf> leaves = leaves_of(items);
  const RaggedLayout layout = layout_of_items(leaves, options.pad, options.batch_dim);
  const bool is_for_gpu = options.device && options.device->is_cuda();
  const PadTarget target{options.pad.value, choose_rank(layout),
                         is_for_gpu ? ArrayDevice(*options.device) : kCpu,
                         dtype_of(c10::get_default_dtype_as_scalartype()).scalar};
  const PaddedParts parts = pad_items(leaves, layout, target);
  // Torch keeps pinned memory from reuse until its upload is over.
  const auto moved = [&](const at::Tensor& tensor) {
    const bool is_pinned = is_for_gpu && tensor.is_cpu() && !tensor.is_sparse();
    return options.device ? tensor.to(*options.device, tensor.scalar_type(), is_pinned) : tensor;
  };
  return {moved(tensor_of_padded(parts.data, items, layout)),
          target.mask_rank ? moved(tensor_of(parts.mask)) : at::Tensor(),
          tensor_of(layout.sizes_array()), layout.form};
}

RaggedLayout layout_of(const at::Tensor& data, const at::Tensor& sizes, const Raggedness& form) {
  if (const char* why = why_unsupported(data)) throw BatchError(std::string("the data ") + why);
  if (const char* why = why_unsupported(sizes)) throw BatchError(std::string("sizes ") + why);
  if (data.layout() != c10::kStrided) throw BatchError("only dense data can be unpadded");
  return RaggedLayout::of(data.sizes(), array_of(sizes), form);
}

}  // namespace

Padded pad(at::TensorList items, const PadOptions& options) {
  return pad_tensors(items, options,
                     [](const RaggedLayout& layout) { return layout.form.mask_rank(); });
}

at::Tensor pad_without_mask(at::TensorList items, const PadOptions& options) {
  return pad_tensors(items, options, [](const RaggedLayout&) { return std::nullopt; }).data;
}

std::pair<at::Tensor, at::Tensor> to_tensor_mask(at::TensorList items,
                                                 std::optional<std::int64_t> mask_dim) {
  Padded padded =
      pad_tensors(items, {.pad = {.dims = std::nullopt}},
                  [&](const RaggedLayout& layout) { return choose_mask_rank(layout, mask_dim); });
  return {std::move(padded.data), std::move(padded.mask)};
}

std::vector<at::Tensor> unpad(const at::Tensor& data, const at::Tensor& sizes,
                              const Raggedness& form) {
  return unpad_by(data, layout_of(data, sizes, form));
}

at::Tensor unpad_packed(const at::Tensor& data, const at::Tensor& sizes, const Raggedness& form) {
  return pack(data, layout_of(data, sizes, form), Packing::kJoined);
}

at::Tensor unpad_nested(const at::Tensor& data, const at::Tensor& sizes, const Raggedness& form) {
  const RaggedLayout layout = layout_of(data, sizes, form);
  if (layout.rows() == 0) {
    return at::_nested_tensor_from_tensor_list({}, data.scalar_type(), {}, data.device(), {});
  }
  const auto [shapes, strides, offsets] = layout.flat_views();
  return at::_nested_view_from_buffer(pack(data, layout, Packing::kFlat), tensor_of(shapes),
                                      tensor_of(strides), tensor_of(offsets));
}

at::Tensor from_padded_tensor(const at::Tensor& data, const at::Tensor& sizes) {
  Raggedness form{.dims = Shape(std::max<std::int64_t>(data.dim() - 1, 0))};
  std::iota(form.dims.begin(), form.dims.end(), 0);
  return unpad_nested(data, sizes, form);
}

Padded Padded::like(at::Tensor other) const {
  check_padded_alike(other.sizes(), data.sizes(), form);
  const RaggedLayout layout = RaggedLayout::of(other.sizes(), array_of(sizes), form);
  const bool mask_fits = mask.device() == other.device() &&
                         ShapeView(mask.sizes()) == layout.mask_shape(layout.form.mask_rank());
  at::Tensor own_mask = mask_fits ? mask : tensor_of(make_mask(layout, other.device()));
  return {std::move(other), std::move(own_mask), sizes, form};
}

std::vector<at::Tensor> Padded::unpad() const { return oxcart::unpad(data, sizes, form); }

}  // namespace oxcart
