#include "oxcart/tree/tree.h"

#include <fmt/format.h>

#include <stdexcept>

#include "oxcart/base/cases.h"

namespace oxcart {

void check_leaves(const Tree& tree) {
  if (tree.leaves.size() == tree.structure.leaf_count()) return;
  throw std::invalid_argument(fmt::format("a tree has {} leaves, but its structure holds {}",
                                          tree.leaves.size(), tree.structure.leaf_count()));
}

std::span<const Leaf> leaves_under(const Tree& tree, std::size_t node) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  const std::size_t first = nodes[node].first_leaf;
  const std::size_t next = nodes[node].end;
  const std::size_t end = next < nodes.size() ? nodes[next].first_leaf : tree.leaves.size();
  return std::span(tree.leaves).subspan(first, end - first);
}

void TreeBuilder::copy(const Tree& source, std::size_t node) {
  const std::span<const TreeNode> nodes = source.structure.nodes();
  rebuild(source.structure, node, [&](std::size_t at) {
    if (nodes[at].kind != NodeKind::kLeaf) return false;
    leaf(Leaf(source.leaves[nodes[at].first_leaf]));
    return true;
  });
}

Leaf clone(const Leaf& leaf) {
  return std::visit(Cases{[](const Value& value) -> Leaf { return value; },
                          [](const Array& array) -> Leaf { return array.clone(); },
                          [](Composite composite) -> Leaf {
                            for (Array& part : composite.parts) part = part.clone();
                            return composite;
                          }},
                    leaf);
}

std::string describe(const Leaf& leaf) {
  return std::visit(
      Cases{[](const Value& value) { return describe(value); },
            [](const Array& array) {
              const ShapeView sizes = array.sizes;
              if (array.kind == ArrayKind::kBatchSize) {
                return "batch size " + describe(sizes.first(sizes.size() - 1));
              }
              return fmt::format("{} of shape {}", array.dtype.name(), describe(sizes));
            },
            [](const Composite& composite) {
              if (composite.kind != CompositeKind::kCoo || composite.parts.size() != 2) {
                return fmt::format("a {} tensor", composite.kind_name());
              }
              const Array& values = composite.parts.back();
              return fmt::format("sparse {} of shape {} with {} dense dims", values.dtype.name(),
                                 describe(composite.sizes), values.rank() - 1);
            }},
      leaf);
}

}  // namespace oxcart
