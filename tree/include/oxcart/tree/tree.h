#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/composite.h"
#include "oxcart/tree/detail/structure.h"
#include "oxcart/tree/detail/value.h"

namespace oxcart {

using Leaf = std::variant<Value, Array, Composite>;

/// Any value that can travel. Make and read one with `to_tree` and `from_tree`: its members, and
/// the rest of this file, are details.
struct Tree {
  Structure structure;
  std::vector<Leaf> leaves;
};

/// Throws `std::invalid_argument` unless the tree has as many leaves as its structure holds.
void check_leaves(const Tree& tree);

/// The leaves of the subtree at `node`.
std::span<const Leaf> leaves_under(const Tree& tree, std::size_t node);

/// Needs an array or a composite.
inline const Shape& shape_of(const Leaf& leaf) {
  const Array* array = std::get_if<Array>(&leaf);
  return array != nullptr ? array->sizes : std::get<Composite>(leaf).sizes;
}

/// A copy that owns its memory.
Leaf clone(const Leaf& leaf);
/// A short text for messages.
std::string describe(const Leaf& leaf);

/// Builds a tree in pre-order. After `open` come `arity` children, each preceded by `key` if the
/// container has keys.
class TreeBuilder {
 public:
  void open(NodeKind kind, std::size_t arity, std::string_view type_name = {},
            std::string_view context = {}) {
    put(bytes_, kind);
    put_count(bytes_, arity);
    if (leaves_.empty()) leaves_.reserve(std::min(arity, kMostLeavesGuessed));
    if (has_type(kind)) {
      put_string(bytes_, type_name);
      put_string(bytes_, context);
    }
  }
  void open(const TreeNode& like) { open(like.kind, like.arity, like.type_name, like.context); }
  void key(std::string_view literal) { put_string(bytes_, literal); }
  /// Like `key(string_literal(text))`.
  void text_key(std::string_view text) {
    if (text.size() >= 0x80) return key(string_literal(text));
    put_count(bytes_, 2 + text.size());
    put(bytes_, Tag::kString);
    put_string(bytes_, text);
  }
  void leaf(Leaf&& leaf) {
    put(bytes_, NodeKind::kLeaf);
    leaves_.push_back(std::move(leaf));
  }

  Tree finish() && {
    return {Structure::parse({bytes_.data(), bytes_.size()}), std::move(leaves_)};
  }

  /// Copies the subtree at `node`, without its key. Its arrays are shared.
  void copy(const Tree& source, std::size_t node);

  /// Likewise. `replace(index)` is asked about each node
  /// first, and returns true if it has added a subtree in that one's place, as it must for leaves.
  template <typename Replace>
  void rebuild(const Structure& source, std::size_t node, const Replace& replace) {
    if (replace(node)) return;
    const std::span<const TreeNode> nodes = source.nodes();
    open(nodes[node]);
    for (std::size_t child = node + 1; child < nodes[node].end; child = nodes[child].end) {
      if (has_keys(nodes[node].kind)) key(nodes[child].key);
      rebuild(source, child, replace);
    }
  }

 private:
  static constexpr std::size_t kMostLeavesGuessed = 1 << 16;

  ByteBuffer bytes_;
  std::vector<Leaf> leaves_;
};

}  // namespace oxcart
