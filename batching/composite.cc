#include "oxcart/batching/detail/composite.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>

#include <algorithm>
#include <array>

#include "oxcart/batching/detail/bytes.h"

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

// Torch's validation indexes by the values' rank, and allocates by the sizes of empty indices.
void check_sparse_parts(const std::vector<Array>& parts, std::size_t expected) {
  constexpr std::int64_t kLargestEmptyDim = 1 << 20;
  if (parts.size() != expected) throw_malformed("a sparse tensor has the wrong number of parts");
  for (const Array& part : parts) {
    if (part.rank() == 0) throw_malformed("a part of a sparse tensor has no dims");
    if (&part != &parts.back() && part.nbytes() == 0 &&
        std::ranges::max(part.sizes) > kLargestEmptyDim) {
      throw_malformed("a sparse tensor's indices are empty, yet have a huge dim");
    }
  }
}

at::Tensor compose(const Composite& composite) {
  const std::vector<Array>& parts = composite.parts;
  if (composite.kind == CompositeKind::kNested) {
    std::vector<at::Tensor> items;
    items.reserve(parts.size());
    for (const Array& part : parts) items.emplace_back(part.tensor());
    return at::_nested_tensor_from_tensor_list(items);
  }
  if (composite.kind > CompositeKind::kNested) {
    throw EncodeError("only Python can open a " + composite.kind_name() + " tensor");
  }
  check_sparse_parts(parts, composite.kind == CompositeKind::kCoo ? 2 : 3);
  const c10::Layout layout = kSparseLayouts.at(static_cast<std::size_t>(composite.kind));
  const at::Tensor indices = parts[0].clone().tensor();
  const at::Tensor values = parts.back().tensor();
  const at::TensorOptions options = values.options().layout(layout);
  if (composite.kind == CompositeKind::kCoo) {
    at::_validate_sparse_coo_tensor_args(indices, values, composite.sizes, composite.coalesced);
    return at::_sparse_coo_tensor_unsafe(indices, values, composite.sizes, options,
                                         composite.coalesced);
  }
  const at::Tensor plain = parts[1].clone().tensor();
  at::_validate_sparse_compressed_tensor_args(indices, plain, values, composite.sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(indices, plain, values, composite.sizes, options);
}

}  // namespace

Composite Composite::of(const at::TensorBase& tensor) {
  Composite composite;
  const at::Tensor detached = at::Tensor(tensor).detach();
  if (tensor.is_nested()) {
    composite.kind = CompositeKind::kNested;
  } else {
    const auto* layout = std::ranges::find(kSparseLayouts, tensor.layout());
    if (layout == kSparseLayouts.end()) throw EncodeError("its layout is not supported");
    composite.kind = static_cast<CompositeKind>(layout - kSparseLayouts.begin());
    composite.coalesced = tensor.is_sparse() && detached.is_coalesced();
    composite.sizes = Shape(tensor.sizes());
  }
  for (const at::Tensor& part : parts_of(detached)) composite.parts.push_back(Array::of(part));
  return composite;
}

at::TensorBase Composite::tensor() const {
  // Torch warns that some layouts are new. The receiver did not choose them, and a peer is silent.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  try {
    return compose(*this);
  } catch (const c10::Error& error) {
    throw EncodeError("invalid " + kind_name() + " tensor: " + error.what_without_backtrace());
  }
}

std::string Composite::kind_name() const {
  constexpr std::array kNames{"sparse COO", "sparse CSR", "sparse CSC", "sparse BSR",
                              "sparse BSC", "nested",     "jagged",     "quantized"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace oxcart
