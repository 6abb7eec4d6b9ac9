#include "oxcart/batching/ragged_items.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "collate/column.h"
#include "oxcart/batching/ragged_layout.h"

namespace oxcart {
namespace {

bool has_dims(const Pad& pad, std::int64_t rank) {
  if (!pad.dims) return rank > 0;
  return std::ranges::all_of(*pad.dims,
                             [rank](std::int64_t dim) { return dim >= -rank && dim < rank; });
}

void add_extents(Extents& extents, const Array& array, const Shape& dims, const Pad& pad,
                 Join join) {
  pattern_of(pad.value, array.dtype);
  Shape row = array.sizes;
  if (join.mode == JoinMode::kCat) row.erase(row.begin() + joined_dim(array, join).value());
  Shape sizes;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    const std::optional<std::int64_t> size = pad.padded_size(i, row[dims[i]]);
    if (!size) {
      throw BatchError(fmt::format("it has size {} on dim {}, and length is only {}", row[dims[i]],
                                   dims[i], pad.length_of(i).value_or(0)));
    }
    sizes.push_back(*size);
    row[dims[i]] = 1;
  }
  auto position_bytes = static_cast<double>(array.dtype.itemsize);
  for (const std::int64_t size : row) position_bytes *= static_cast<double>(size);
  extents.add_leaf(std::move(sizes), position_bytes + sizeof(bool));  // The mask's.
}

// The nodes that the paths lead to, by path.
std::map<std::string_view, std::size_t> find_nodes(const Structure& structure,
                                                   const PadRules& pads) {
  std::map<std::string_view, std::size_t> found;
  const std::span<const TreeNode> nodes = structure.nodes();
  const auto search = [&](const auto& self, std::size_t node, const std::string& path) -> void {
    if (const auto rule = pads.find(path); rule != pads.end()) found.emplace(rule->first, node);
    const std::string prefix = path.empty() ? path : path + ".";
    const auto below = pads.lower_bound(prefix);
    if (below == pads.end() || !below->first.starts_with(prefix)) return;
    std::size_t position = 0;
    for (std::size_t child = node + 1; child < nodes[node].end; child = nodes[child].end) {
      self(self, child, child_path(path, nodes[child].key, position++));
    }
  };
  search(search, 0, "");
  return found;
}

bool is_number_of_any_size(const Leaf& leaf) {
  return number_type(leaf) || std::get_if<BigInt>(std::get_if<Value>(&leaf)) != nullptr;
}

// Lists that are padded with NaN or 0.5 stand for floats, even one that is empty or has only ints.
ElementType least_type_for(const Pad& pad) {
  const long double value = pad.value.real();
  const bool is_whole = std::isfinite(value) && value == std::trunc(value);
  return pad.value.kind() == NumberKind::kFloat && !is_whole ? ElementType::kFloat64
                                                             : ElementType::kBool;
}

// Nothing unless the node is a list or tuple of numbers alone.
std::optional<Array> numbers_at(const Tree& item, std::size_t index, const Pad& pad) {
  const std::span<const TreeNode> nodes = item.structure.nodes();
  const TreeNode& node = nodes[index];
  if (node.kind != NodeKind::kList && node.kind != NodeKind::kTuple) return std::nullopt;
  const auto is_leaf = [](const TreeNode& child) { return child.kind == NodeKind::kLeaf; };
  if (!std::ranges::all_of(nodes.subspan(index + 1, node.arity), is_leaf)) return std::nullopt;
  const auto leaves = std::span(item.leaves).subspan(node.first_leaf, node.arity);
  std::optional<Array> array = array_of_numbers(leaves, least_type_for(pad));
  if (array || !std::ranges::all_of(leaves, is_number_of_any_size)) return array;
  throw BatchError(fmt::format("at {}: no dtype of at most 64 bits holds all its numbers exactly",
                               quote_path(item.structure.node_path(index))));
}

std::int64_t row_rank(const Array& array, Join join) {
  return array.rank() - (join.mode == JoinMode::kStack ? 0 : 1);
}

std::string describe_lack_of_dims(const Leaf& leaf, const Pad& pad, Join join) {
  return fmt::format(
      "{} lacks the dims {} to be padded on{}", describe(leaf), pad.dims ? describe(*pad.dims) : "",
      join.mode == JoinMode::kStack ? "" : ", which are counted without the joined dim");
}

// Whether one of the arrays that `pad` covers has its dims. If none does, they are a mistake.
bool pads_some_leaf(const Pad& pad, const Tree& item, Join join, std::span<const LeafRule> rules) {
  for (std::size_t i = 0; i < rules.size(); ++i) {
    const Array* array = std::get_if<Array>(&item.leaves[i]);
    if (rules[i].pad == &pad && array != nullptr && has_dims(pad, row_rank(*array, join))) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::optional<Shape> ragged_dims(const Leaf& leaf, const LeafRule& rule, Join join) {
  if (rule.pad == nullptr || std::holds_alternative<Value>(leaf) || is_stacked_number(leaf, rule)) {
    return std::nullopt;
  }
  const Array* array = std::get_if<Array>(&leaf);
  if (array == nullptr)
    throw BatchError("only a dense array can be padded here, not " + describe(leaf));
  if (array->kind == ArrayKind::kBatchSize) {
    throw BatchError("a container with a batch size cannot hold padded leaves");
  }
  const std::int64_t rank = row_rank(*array, join);
  if (has_dims(*rule.pad, rank)) return rule.pad->dims_for(rank);
  if (!rule.is_named) return std::nullopt;
  throw BatchError(describe_lack_of_dims(leaf, *rule.pad, join));
}

Extents measure(const Tree& item, Join join, std::span<const LeafRule> rules) {
  Extents extents;
  if (std::ranges::none_of(rules, &LeafRule::pad)) return extents;
  const Pad* checked = nullptr;
  for (const std::size_t i : item.structure.sorted_leaves()) {
    const Leaf& leaf = item.leaves[i];
    const Pad* const pad = rules[i].pad;
    try {
      if (const std::optional<Shape> dims = ragged_dims(leaf, rules[i], join)) {
        add_extents(extents, std::get<Array>(leaf), *dims, *pad, join);
      } else if (const Array* array = std::get_if<Array>(&leaf); pad != nullptr && pad != checked &&
                                                                 array != nullptr &&
                                                                 row_rank(*array, join) > 0) {
        if (!pads_some_leaf(*pad, item, join, rules)) {
          throw BatchError(describe_lack_of_dims(leaf, *pad, join));
        }
        checked = pad;
      }
    } catch (const BatchError& error) {
      throw BatchError(
          fmt::format("at {}: {}", quote_path(item.structure.leaf_path(i)), error.what()));
    }
  }
  return extents;
}

std::optional<Tree> with_lists_as_tensors(const Tree& item, std::span<const LeafRule> rules,
                                          const PadRules& pads) {
  // The usual case: each path names a leaf.
  if (std::cmp_equal(std::ranges::count_if(rules, &LeafRule::is_named), pads.size())) {
    return std::nullopt;
  }
  std::map<std::size_t, Array> tensors;
  const std::span<const TreeNode> nodes = item.structure.nodes();
  for (const auto& [path, named] : find_nodes(item.structure, pads)) {
    const Pad& pad = pads.at(std::string(path));
    for (std::size_t node = named; node < nodes[named].end; ++node) {
      // Below a path, a tuple is more likely a record than a sequence.
      if (node != named && nodes[node].kind != NodeKind::kList) continue;
      // Longer paths come later, and win.
      if (auto numbers = numbers_at(item, node, pad)) tensors[node] = std::move(*numbers);
    }
  }
  if (tensors.empty()) return std::nullopt;
  TreeBuilder out;
  out.rebuild(item.structure, 0, [&](std::size_t node) {
    if (const auto tensor = tensors.find(node); tensor != tensors.end()) {
      out.leaf(std::move(tensor->second));
      return true;
    }
    if (nodes[node].kind == NodeKind::kLeaf) out.leaf(Leaf(item.leaves[nodes[node].first_leaf]));
    return nodes[node].kind == NodeKind::kLeaf;
  });
  return std::move(out).finish();
}

}  // namespace oxcart
