#pragma once

#include "oxcart/tree/containers.h"
#include "oxcart/tree/detail/read.h"
#include "oxcart/tree/detail/write.h"
#include "oxcart/tree/tree.h"

// Between C++ values and trees. docs/cpp.md lists the types.

namespace oxcart {

/// The tree shares the memory of the value's tensors. Throws `EncodeError`.
template <typename T>
Tree to_tree(const T& value) {
  return detail::tree_of(value);
}

/// Throws `EncodeError`, which gives the path of what does not suit `T`.
template <typename T>
T from_tree(const Tree& tree) {
  if constexpr (std::same_as<T, Tree>) return tree;
  return detail::read<T>(detail::Subtree(tree));
}

}  // namespace oxcart

#ifdef OXCART_LIBTORCH
#include "oxcart/batching/convert.h"
#endif
