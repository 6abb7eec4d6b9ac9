#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "allocation.h"
#include "checks.h"
#include "dense.h"
#include "oxcart/batching/padding.h"
#include "oxcart/tree/errors.h"
#include "oxcart/tree/torch_bridge.h"
#include "ragged/slots.h"
#include "sparse.h"

namespace oxcart {
namespace {

bool is_sparse(const at::Tensor& tensor) { return tensor.layout() != c10::kStrided; }

std::string summary(const at::Tensor& item) {
  return fmt::format("{}{} of shape {} on {}", is_sparse(item) ? "sparse " : "",
                     dtype_of(item.scalar_type()).name(), describe(item.sizes()),
                     item.device().str());
}

// What must be the same in all items, and is not. Null if there is no such thing.
const char* difference(const at::Tensor& item, const at::Tensor& first) {
  if (item.dim() != first.dim()) return "ranks";
  if (item.dtype() != first.dtype()) return "dtypes";
  if (item.device() != first.device()) return "devices";
  return is_sparse(item) != is_sparse(first) ? "layouts" : nullptr;
}

RaggedLayout layout_of(at::TensorList items, const PadOptions& options) {
  options.pad.validate();
  std::vector<ShapeView> shapes;
  shapes.reserve(items.size());
  for (const at::Tensor& item : items) {
    if (const char* why = why_unsupported(item)) {
      throw BatchError(fmt::format("item {} {}", shapes.size(), why));
    }
    if (const char* what = difference(item, items.front())) {
      throw BatchError(fmt::format("item {} is {}, and item 0 is {}: their {} differ",
                                   shapes.size(), summary(item), summary(items.front()), what));
    }
    shapes.push_back(item.sizes());
  }
  std::int64_t rank = items.empty() ? 1 : items.front().dim();
  if (items.empty() && options.pad.dims) {
    for (const std::int64_t dim : *options.pad.dims)
      rank = std::max(rank, dim < 0 ? -dim : dim + 1);
  }
  return RaggedLayout::fitting(shapes, std::min<std::int64_t>(rank, kMaxRank), options.pad,
                               options.batch_dim);
}

// The mask is undefined if `mask_rank` is 0.
std::pair<at::Tensor, at::Tensor> assemble(at::TensorList items, const RaggedLayout& layout,
                                           const PadOptions& options, std::int64_t mask_rank) {
  const at::TensorOptions like = items.empty() ? at::TensorOptions() : items.front().options();
  const c10::Device device = options.device.value_or(like.device());
  const bool uploads = like.device().is_cpu() && device.is_cuda();
  const at::TensorOptions dense = like.layout(c10::kStrided).pinned_memory(uploads);
  const Pattern pattern = pattern_of(options.pad.value, dtype_of(like.dtype().toScalarType()));

  CopyPlan plan;
  at::Tensor data;
  at::Tensor mask;
  if (like.layout() == c10::kStrided) {
    data = empty_to_fill(layout.shape, dense);
    const std::size_t runs = 4 * items.size();  // Real and padding, in data and mask.
    if (data.is_cpu()) plan.expect_runs(runs, static_cast<std::int64_t>(data.nbytes()));
  }
  if (mask_rank > 0) {
    mask = empty_to_fill(layout.mask_shape(mask_rank), dense.dtype(c10::kBool));
    plan_mask(array_of(mask), layout, plan);
  }
  if (data.defined()) {
    data = pad_into(std::move(data), items, layout, pattern, plan);
  } else if (pattern == Pattern{}) {
    data = pad_sparse(items, layout);
    plan.run();
  } else {
    throw BatchError("sparse items can be padded only with 0, not " +
                     c10::toString(options.pad.value));
  }
  if (device == like.device()) return {std::move(data), std::move(mask)};
  // Torch keeps pinned memory from reuse until its upload is over.
  const auto moved = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(device, tensor.scalar_type(), uploads && !is_sparse(tensor))
                            : tensor;
  };
  return {moved(data), moved(mask)};
}

struct MaskNeed {
  std::int64_t rank = 0;
  std::size_t item = 0;  // One that needs so many dims.
};

MaskNeed least_mask(at::TensorList items, const Shape& slot) {
  MaskNeed need;
  if (std::ranges::find(slot, 0) != slot.end()) return need;
  for (std::size_t row = 0; row < items.size(); ++row) {
    const c10::IntArrayRef sizes = items[row].sizes();
    std::int64_t rank = 0;
    for (std::int64_t dim = 0; dim < std::ssize(slot); ++dim) {
      if (sizes[dim] != slot[dim]) rank = dim + 2;
    }
    if (items[row].numel() == 0) rank = 1;  // Its whole slot is padding.
    if (rank > need.rank) need = {rank, row};
  }
  return need;
}

}  // namespace

Padded pad(at::TensorList items, const PadOptions& options) {
  const RaggedLayout layout = layout_of(items, options);
  auto [data, mask] = assemble(items, layout, options, layout.form.mask_rank());
  return {std::move(data), std::move(mask), tensor_of(layout.sizes_array()), layout.form};
}

at::Tensor pad_without_mask(at::TensorList items, const PadOptions& options) {
  return assemble(items, layout_of(items, options), options, 0).first;
}

std::pair<at::Tensor, at::Tensor> to_tensor_mask(at::TensorList items,
                                                 std::optional<std::int64_t> mask_dim) {
  const PadOptions options{.pad = {.dims = std::nullopt}};
  const RaggedLayout layout = layout_of(items, options);
  const MaskNeed need = least_mask(items, layout.slot_shape());
  const std::int64_t rank = mask_dim.value_or(need.rank);
  if (rank < 0 || rank > std::ssize(layout.shape)) {
    throw BatchError(
        fmt::format("mask_dim is {}, but the data has {} dims", rank, layout.shape.size()));
  }
  if (rank < need.rank) {
    throw BatchError(fmt::format(
        "mask_dim is {}, but it takes {} to tell item {} of shape {} from its padding to {}", rank,
        need.rank, need.item, describe(items[need.item].sizes()), describe(layout.slot_shape())));
  }
  auto result = assemble(items, layout, options, rank);
  if (rank == 0) result.second = at::ones({}, at::dtype(c10::kBool).device(result.first.device()));
  return result;
}

Padded Padded::like(at::Tensor other) const {
  const std::int64_t rank = form.mask_rank();
  bool fits = other.dim() >= rank && other.size(form.batch_dim) == data.size(form.batch_dim);
  for (const std::int64_t dim : form.dims) {
    fits = fits && other.size(form.data_dim(dim)) == data.size(form.data_dim(dim));
  }
  if (!fits) {
    throw BatchError(fmt::format(
        "a tensor of shape {} is not padded like data of shape {}: the batch dim and the ragged "
        "dims must agree",
        describe(other.sizes()), describe(data.sizes())));
  }
  if (other.sizes().slice(0, rank) == mask.sizes() && other.device() == mask.device()) {
    return {std::move(other), mask, sizes, form};
  }
  const RaggedLayout layout = RaggedLayout::of(other.sizes(), array_of(sizes.cpu()), form);
  at::Tensor own_mask =
      empty_to_fill(layout.mask_shape(rank), mask.options().device(other.device()));
  CopyPlan plan;
  plan_mask(array_of(own_mask), layout, plan);
  plan.run();
  return {std::move(other), std::move(own_mask), sizes, form};
}

}  // namespace oxcart
