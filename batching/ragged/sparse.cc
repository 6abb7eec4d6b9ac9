#include "ragged/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <vector>

#include "oxcart/batching/errors.h"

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
  return at::stack(grown, layout.form.batch_dim);
}

}  // namespace oxcart
