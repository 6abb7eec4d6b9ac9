#include <ATen/core/Tensor.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <array>

#include "oxcart/libtorch/bridge.h"
#include "oxcart/tree/detail/bytes.h"

namespace oxcart {
namespace {

// In the order of `CompositeKind`.
constexpr std::array kSparseLayouts{c10::kSparse, c10::kSparseCsr, c10::kSparseCsc, c10::kSparseBsr,
                                    c10::kSparseBsc};

std::vector<at::Tensor> parts_of(const at::Tensor& tensor) {
  if (tensor.is_nested()) return tensor.unbind();
  switch (tensor.layout()) {
    case c10::kSparse:
      return {tensor._indices(), tensor._values()};
    case c10::kSparseCsr:
    case c10::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    default:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
}

// Torch calls any COO tensor that it makes from a CSR one coalesced, even if that was unsorted.
at::Tensor truly_coalesced(const at::Tensor& coo) {
  try {
    at::_validate_sparse_coo_tensor_args(coo._indices(), coo._values(), coo.sizes(), true);
    return coo;
  } catch (const c10::Error&) {
    return coo.clone()._coalesced_(false).coalesce();
  }
}

// Torch's validation indexes by the values' rank, and allocates by the sizes of empty indices.
void check_sparse_parts(const std::vector<Array>& parts, std::size_t expected) {
  if (parts.size() != expected) throw_malformed("a sparse tensor has the wrong number of parts");
  for (const Array& part : parts) {
    if (part.rank() == 0) throw_malformed("a part of a sparse tensor has no dims");
    if (&part != &parts.back() && is_empty_yet_huge(part)) {
      throw_malformed("a sparse tensor's indices are empty, yet have a huge dim");
    }
  }
}

// The parts of a CSR, CSC, BSR or BSC tensor.
struct CompressedParts {
  at::Tensor offsets;
  at::Tensor indices;
  at::Tensor values;
};

// Torch's own products leave the indices of a row unsorted, though its validation and some of its
// kernels need them sorted and distinct. The parts may hold anything: they are validated
// afterwards.
CompressedParts sort_indices(const CompressedParts& parts) {
  const auto& [offsets, indices, values] = parts;
  const std::int64_t dim = indices.dim() - 1;
  const at::Tensor entries = at::arange(indices.size(dim), offsets.options()).expand_as(indices);
  const at::Tensor rows = at::searchsorted(offsets, entries.contiguous(), false, /*right=*/true);
  at::Tensor order = indices.argsort(/*stable=*/true, dim);
  order = order.gather(dim, rows.gather(dim, order).argsort(/*stable=*/true, dim));

  const at::Tensor sorted = indices.gather(dim, order);
  while (order.dim() < values.dim()) order = order.unsqueeze(-1);
  const at::Tensor moved = values.gather(dim, order.expand_as(values));
  if (dim > 0) return {offsets, sorted, moved};  // Each matrix must keep its number of entries.

  at::Tensor is_new = at::ones_like(sorted, c10::kBool);
  is_new.slice(0, 1).copy_(sorted.diff().ne(0).logical_or(rows.diff().ne(0)));
  const at::Tensor distinct = sorted.masked_select(is_new);
  if (distinct.numel() == sorted.numel()) return {offsets, sorted, moved};
  const at::Tensor counts = is_new.cumsum(0);
  return {at::constant_pad_nd(counts, {1, 0}).index_select(0, offsets).to(offsets.dtype()),
          distinct,
          at::zeros_like(moved.slice(0, 0, distinct.numel())).index_add_(0, counts.sub(1), moved)};
}

bool can_sort(const CompressedParts& parts) {
  const auto& [offsets, indices, values] = parts;
  return indices.numel() > 1 && offsets.dim() == indices.dim() && values.dim() >= indices.dim() &&
         values.sizes().slice(0, indices.dim()) == indices.sizes();
}

// A copy that the sender cannot change once it has been validated. Indices may have stayed on the
// host when their values went to a GPU.
at::Tensor private_indices(const Composite& composite, std::size_t part) {
  return tensor_of(composite.parts[part].to(composite.parts.back().device));
}

// Values that were downloaded are pinned, and the copies of their indices are not.
constexpr bool kCheckPinning = false;

at::Tensor compose_coo(const Composite& composite) {
  const at::Tensor indices = private_indices(composite, 0);
  const at::Tensor values = tensor_of(composite.parts[1]);
  at::_validate_sparse_coo_tensor_args(indices, values, composite.sizes, composite.coalesced,
                                       kCheckPinning);
  return at::_sparse_coo_tensor_unsafe(indices, values, composite.sizes,
                                       values.options().layout(c10::kSparse), composite.coalesced);
}

at::Tensor compose_compressed(const Composite& composite) {
  const c10::Layout layout = kSparseLayouts.at(static_cast<std::size_t>(composite.kind));
  const auto validated = [&](const CompressedParts& parts) {
    const auto& [offsets, indices, values] = parts;
    at::_validate_sparse_compressed_tensor_args(offsets, indices, values, composite.sizes, layout,
                                                kCheckPinning);
    return at::_sparse_compressed_tensor_unsafe(offsets, indices, values, composite.sizes,
                                                values.options().layout(layout));
  };
  const CompressedParts parts{private_indices(composite, 0), private_indices(composite, 1),
                              tensor_of(composite.parts[2])};
  try {
    return validated(parts);
  } catch (const c10::Error&) {
    if (!can_sort(parts)) throw;
    return validated(sort_indices(parts));
  }
}

at::Tensor compose(const Composite& composite) {
  const std::vector<Array>& parts = composite.parts;
  if (composite.kind == CompositeKind::kNested) {
    std::vector<at::Tensor> items;
    items.reserve(parts.size());
    for (const Array& part : parts) items.emplace_back(tensor_of(part));
    return at::_nested_tensor_from_tensor_list(items);
  }
  if (composite.kind > CompositeKind::kNested) {
    throw EncodeError("only Python can open a " + composite.kind_name() + " tensor");
  }
  const bool is_coo = composite.kind == CompositeKind::kCoo;
  check_sparse_parts(parts, is_coo ? 2 : 3);
  return is_coo ? compose_coo(composite) : compose_compressed(composite);
}

}  // namespace

Composite composite_of(const at::TensorBase& tensor) {
  Composite composite;
  at::Tensor detached = at::Tensor(tensor).detach();
  if (tensor.is_nested()) {
    composite.kind = CompositeKind::kNested;
  } else {
    const auto* layout = std::ranges::find(kSparseLayouts, tensor.layout());
    if (layout == kSparseLayouts.end()) throw EncodeError("its layout is not supported");
    composite.kind = static_cast<CompositeKind>(layout - kSparseLayouts.begin());
    composite.coalesced = tensor.is_sparse() && detached.is_coalesced();
    composite.sizes = Shape(tensor.sizes());
    if (composite.coalesced && tensor.is_cpu()) detached = truly_coalesced(detached);
  }
  for (const at::Tensor& part : parts_of(detached)) composite.parts.push_back(array_of(part));
  return composite;
}

at::Tensor tensor_of(const Composite& composite) {
  // Torch warns that some layouts are new. The receiver did not choose them, and a peer is silent.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  try {
    return compose(composite);
  } catch (const c10::Error& error) {
    throw EncodeError("invalid " + composite.kind_name() +
                      " tensor: " + error.what_without_backtrace());
  }
}

}  // namespace oxcart
