#include "oxcart/batching/rule_paths.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "oxcart/batching/collation.h"
#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

// Whether `path` leads from `node` to a node, or into a leaf for which `is_none(leaf)` holds.
template <typename IsNone>
bool has_path(std::span<const TreeNode> nodes, std::size_t node, std::string_view path,
              const IsNone& is_none) {
  if (path.empty()) return true;
  if (nodes[node].kind == NodeKind::kLeaf) return is_none(nodes[node].first_leaf);
  std::size_t position = 0;
  for (std::size_t child = node + 1; child < nodes[node].end; child = nodes[child].end) {
    const std::string name = child_path({}, nodes[child].key, position++);
    if (path == name) return true;
    // A key may hold dots, so several children can begin the path.
    if (path.size() > name.size() + 1 && path.starts_with(name) && path[name.size()] == '.' &&
        has_path(nodes, child, path.substr(name.size() + 1), is_none)) {
      return true;
    }
  }
  return false;
}

// A list of numbers counts as one leaf, as it does for `pad`.
std::string list_leaves(const Tree& item) {
  constexpr std::size_t kMostListed = 32;
  const std::span<const TreeNode> nodes = item.structure.nodes();
  const auto is_number = [&item](const TreeNode& node) {
    return node.kind == NodeKind::kLeaf && number_type(item.leaves[node.first_leaf]);
  };
  std::vector<std::string> paths;
  for (std::size_t at = 0; at < nodes.size() && paths.size() <= kMostListed;) {
    const TreeNode& node = nodes[at];
    if (node.kind == NodeKind::kLeaf ||
        (node.kind == NodeKind::kList &&
         std::ranges::all_of(nodes.subspan(at + 1, node.arity), is_number))) {
      paths.push_back(paths.size() < kMostListed ? quote_path(item.structure.node_path(at))
                                                 : "...");
      at = node.end;
    } else {
      ++at;
    }
  }
  return paths.empty() ? "it has no leaves" : fmt::format("it has {}", fmt::join(paths, ", "));
}

}  // namespace

std::vector<RulePath> missing_paths(const Structure& structure, const ValueRules& values,
                                    const PadRules& pads) {
  std::vector<RulePath> missing;
  const auto look_for = [&](std::string_view option, std::string_view path) {
    if (has_path(structure.nodes(), 0, path, [](std::size_t) { return false; })) return;
    missing.push_back({option, path});
  };
  for (const auto& [path, pad] : pads) look_for("pad", path);
  for (const auto& [path, mode] : values.by_path) look_for("values", path);
  return missing;
}

void refuse_missing_paths(const Tree& item, std::span<const RulePath> missing) {
  const auto is_none = [&item](std::size_t leaf) {
    return std::get_if<std::monostate>(std::get_if<Value>(&item.leaves[leaf])) != nullptr;
  };
  for (const auto& [option, path] : missing) {
    if (has_path(item.structure.nodes(), 0, path, is_none)) continue;
    throw BatchError(
        fmt::format("{} names '{}', which the item lacks; {}", option, path, list_leaves(item)));
  }
}

}  // namespace oxcart
