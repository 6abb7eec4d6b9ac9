#include "sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "allocation.h"
#include "oxcart/tree/errors.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

// A sparse dim grows for free. A dense one is padded in the values.
at::Tensor grow(const at::Tensor& item, const Shape& slot, Side side) {
  // Only a coalesced tensor gives values that pass gradients.
  const at::Tensor source = item.requires_grad() ? item.coalesce() : item;
  at::Tensor indices = source._indices();
  const at::Tensor values = item.requires_grad() ? source.values() : source._values();
  if (side == Side::kLeft) indices = indices.clone();
  std::vector<std::int64_t> margins;  // Before and after, from the last dim back.
  for (std::int64_t dim = item.dim() - 1; dim >= 0; --dim) {
    const std::int64_t spare = slot[dim] - item.size(dim);
    const std::int64_t before = side == Side::kLeft ? spare : 0;
    if (dim >= item.sparse_dim()) {
      margins.insert(margins.end(), {before, spare - before});
    } else if (before > 0) {
      indices[dim].add_(before);
    }
  }
  return at::_sparse_coo_tensor_unsafe(
      indices, margins.empty() ? values : at::constant_pad_nd(values, margins), slot,
      item.options());
}

// Torch's own stack would copy the indices twice.
at::Tensor stack_entries(at::TensorList items, const RaggedLayout& layout) {
  const std::int64_t batch_dim = layout.form.batch_dim;
  const std::int64_t sparse_dims = items.front().sparse_dim();
  Shape shape(items.front()._values().sizes());
  shape[0] = 0;
  for (const at::Tensor& item : items) shape[0] += item._nnz();
  const at::Tensor indices =
      empty_to_fill({sparse_dims + 1, shape[0]}, items.front()._indices().options());
  const at::Tensor values = empty_to_fill(shape, items.front()._values().options());

  const Array all_indices = array_of(indices);
  const Array all_values = array_of(values);
  std::vector<Array> sources;  // Alive until the plan has run.
  CopyPlan plan;
  for (std::int64_t row = 0, start = 0; row < layout.rows(); start += items[row++]._nnz()) {
    const std::int64_t count = items[row]._nnz();
    const Array target = all_indices.narrow(1, start, count);
    const Array own = sources.emplace_back(array_of(items[row]._indices()));
    for (std::int64_t dim = 0; dim < sparse_dims; ++dim) {
      plan.add(target.select(0, layout.form.data_dim(dim)), own.select(0, dim));
    }
    plan.add_run(target.device, target.select(0, batch_dim).data, nullptr,
                 count * target.dtype.itemsize, std::bit_cast<Pattern>(std::array{row, row}));
    plan.add(all_values.narrow(0, start, count),
             sources.emplace_back(array_of(items[row]._values())));
  }
  plan.run();
  return at::_sparse_coo_tensor_unsafe(indices, values, layout.shape, items.front().options());
}

}  // namespace

at::Tensor pad_sparse(at::TensorList items, const RaggedLayout& layout) {
  const Shape slot = layout.slot_shape();
  std::vector<at::Tensor> grown;
  grown.reserve(items.size());
  for (const at::Tensor& item : items) {
    grown.push_back(grow(item.is_sparse() ? item : item.to_sparse(), slot, layout.form.side));
    if (grown.back().sparse_dim() != grown.front().sparse_dim()) {
      throw BatchError(fmt::format("item {} has {} sparse dims, and item 0 has {}",
                                   grown.size() - 1, grown.back().sparse_dim(),
                                   grown.front().sparse_dim()));
    }
  }
  const bool is_plain = layout.form.batch_dim <= grown.front().sparse_dim() &&
                        std::ranges::none_of(grown, &at::Tensor::requires_grad);
  return is_plain ? stack_entries(grown, layout) : at::stack(grown, layout.form.batch_dim);
}

}  // namespace oxcart
