#include "state/state_trees.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "oxcart/batching/collation.h"
#include "oxcart/tree/detail/subtree.h"

namespace oxcart {
namespace {

bool is_plain_numbers(const Tree& tree, std::size_t node) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  const std::span<const Leaf> leaves = leaves_under(tree, node);
  const auto is_number = [](const Leaf& leaf) {
    return std::holds_alternative<Value>(leaf) && number_type(leaf);
  };
  const auto is_plain = [](const TreeNode& part) {
    return part.kind == NodeKind::kList || part.kind == NodeKind::kLeaf;
  };
  return !leaves.empty() && std::ranges::all_of(leaves, is_number) &&
         std::ranges::all_of(nodes.subspan(node, nodes[node].end - node), is_plain);
}

}  // namespace

Tree with_state(const Tree& state, const Tree* arguments) {
  TreeBuilder out;
  const std::span<const TreeNode> nodes =
      arguments != nullptr ? arguments->structure.nodes() : std::span<const TreeNode>();
  out.open(NodeKind::kArguments, 1 + (nodes.empty() ? 0 : nodes.front().arity));
  out.key(int_literal(-1));
  out.copy(state, 0);
  for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end) {
    out.key(nodes[child].key);
    out.copy(*arguments, child);
  }
  return std::move(out).finish();
}

std::vector<Tree> unpack(const Tree& result, std::size_t count, std::string_view form) {
  const std::span<const TreeNode> nodes = result.structure.nodes();
  const TreeNode& root = nodes.front();
  if (root.kind != NodeKind::kTuple || root.arity != count) {
    throw BatchError(fmt::format("the handler must return a tuple {}, but it returned {}", form,
                                 root.kind == NodeKind::kLeaf ? describe(result.leaves.front())
                                 : root.kind == NodeKind::kTuple
                                     ? fmt::format("a tuple of {}", root.arity)
                                     : "another container"));
  }
  std::vector<Tree> items;
  items.reserve(count);
  for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end) {
    items.push_back(subtree(result, child));
  }
  return items;
}

Tree subtree(const Tree& tree, std::size_t node) {
  TreeBuilder out;
  out.copy(tree, node);
  return std::move(out).finish();
}

Tree clone(Tree tree) {
  for (Leaf& leaf : tree.leaves) {
    if (!std::holds_alternative<Value>(leaf)) leaf = clone(leaf);
  }
  return tree;
}

Tree with_numbers_as_arrays(const Tree& tree) {
  const bool has_numpy = std::ranges::any_of(tree.leaves, [](const Leaf& leaf) {
    const auto* const array = std::get_if<Array>(&leaf);
    return array != nullptr && array->kind == ArrayKind::kNumpy;
  });
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  TreeBuilder out;
  out.rebuild(tree.structure, 0, [&](std::size_t node) {
    if (is_plain_numbers(tree, node)) {
      Array array = detail::Subtree(tree, "state", node).to_array();
      if (has_numpy) array.kind = ArrayKind::kNumpy;
      out.leaf(std::move(array));
    } else if (nodes[node].kind == NodeKind::kLeaf) {
      out.copy(tree, node);
    } else {
      return false;
    }
    return true;
  });
  return std::move(out).finish();
}

StateOutline::StateOutline(const Tree& tree, bool is_loose) {
  const std::span<const TreeNode> all = tree.structure.nodes();
  TreeBuilder out;
  const auto add = [&](const auto& self, std::size_t node) -> void {
    const TreeNode& at = all[node];
    if (at.kind == NodeKind::kLeaf || at.kind == NodeKind::kEach) {
      nodes.push_back(node);
      return out.leaf({});
    }
    const NodeKind kind = is_loose && at.kind == NodeKind::kList ? NodeKind::kTuple : at.kind;
    out.open(kind, at.arity, at.type_name, is_loose ? std::string_view() : at.context);
    for (std::size_t child = node + 1; child < at.end; child = all[child].end) {
      if (has_keys(at.kind)) out.key(all[child].key);
      self(self, child);
    }
  };
  add(add, 0);
  structure = std::move(out).finish().structure;
}

}  // namespace oxcart
