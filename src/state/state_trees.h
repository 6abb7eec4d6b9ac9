#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "oxcart/tree/tree.h"

// The trees that a handler with state takes and gives.

namespace oxcart {

/// `arguments` with `state` as the first positional one. Null stands for none.
Tree with_state(const Tree& state, const Tree* arguments);

/// The items of a handler's result, which share its arrays. Throws `BatchError` unless it is a
/// tuple of so many. `form` shows them, as in "(state, result)".
std::vector<Tree> unpack(const Tree& result, std::size_t count, std::string_view form);

/// The subtree at `node`, which shares the arrays.
Tree subtree(const Tree& tree, std::size_t node);
/// A copy that owns its memory.
Tree clone(Tree tree);

/// `tree` with an array for each number, and for each list of numbers.
Tree with_numbers_as_arrays(const Tree& tree);

/// A tree's structure, with a leaf for each Each.
struct StateOutline {
  /// With `is_loose`, lists count as tuples. It leaves out contexts too, since a TensorDict's
  /// differs between a row and a batch.
  StateOutline(const Tree& tree, bool is_loose);

  Structure structure;
  std::vector<std::size_t> nodes;  ///< Of the tree, for each leaf of `structure`.
};

}  // namespace oxcart
