#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "oxcart/batching/ragged_layout.h"
#include "oxcart/tree/tree.h"

// Padding and unpadding, on the CPU or on a GPU. Python and the libtorch adapter add tensors and
// gradients to these. Input that does not fit together throws `BatchError`, which names the item.

namespace oxcart {

/// The items must all be arrays, or all be COO tensors. With none, every dim has size 0.
RaggedLayout layout_of_items(std::span<const Leaf> items, const Pad& pad, std::int64_t batch_dim);

/// The rank of the mask of items that are padded on every dim: `wanted`, once it is checked, or the
/// least that tells real elements from padding.
std::int64_t choose_mask_rank(const RaggedLayout& layout, std::optional<std::int64_t> wanted);

struct PadTarget {
  Number value{};
  std::optional<std::int64_t> mask_rank{};  ///< Nothing for no mask.
  /// The GPU that the caller will upload the result to. Host memory is then pinned.
  ArrayDevice destination{};
  ElementType type_of_no_items = ElementType::kFloat32;
};

struct PaddedParts {
  Leaf data;
  Array mask;
};

/// The result is on the items' device. Sparse items take time and memory only for their entries.
PaddedParts pad_items(std::span<const Leaf> items, const RaggedLayout& layout,
                      const PadTarget& target);

/// The items of padded `data`, in one new array.
Array pack_items(const Array& data, const RaggedLayout& layout, Packing packing);

/// Throws unless an array of the shape `other` has the batch dim and the ragged dims of `data`.
void check_padded_alike(ShapeView other, ShapeView data, const Raggedness& form);
Array make_mask(const RaggedLayout& layout, ArrayDevice device);

}  // namespace oxcart
