#pragma once

#include <cstddef>

#include "oxcart/batching/ragged_layout.h"
#include "oxcart/tree/tree.h"

// In a tree, a Padded is a registered container of three arrays. Its context is the literal
// `(batch_dim, pads_on_the_left, dims)`.

namespace oxcart {

inline constexpr std::size_t kPaddedData = 0;
inline constexpr std::size_t kPaddedSizes = 2;

bool is_padded_node(const TreeNode& node, const Structure& structure);
/// The data, mask and sizes must follow.
void open_padded_node(TreeBuilder& out, const Raggedness& form);
Raggedness form_of_padded_node(const TreeNode& node);
void add_padded_node(TreeBuilder& out, Array data, Array mask, const RaggedLayout& layout);
/// Needs `is_padded_node`, and sizes that are on the host. Throws `BatchError`.
RaggedLayout layout_of_padded_node(const TreeNode& node, const Tree& tree);

}  // namespace oxcart
