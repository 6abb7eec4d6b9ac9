#include "oxcart/batching/ragged_items.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "column.h"
#include "ragged/layout.h"

namespace oxcart {
namespace {

bool has_dims(const Pad& pad, std::int64_t rank) {
  if (!pad.dims) return rank > 0;
  return std::ranges::all_of(*pad.dims,
                             [rank](std::int64_t dim) { return dim >= -rank && dim < rank; });
}

Shape padded_sizes(const Array& array, const Shape& dims, const Pad& pad, Join join) {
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
  }
  return sizes;
}

// The nodes that the paths lead to, by path.
std::map<std::string_view, std::size_t> find_nodes(const Structure& structure,
                                                   const PadRules& pads) {
  std::map<std::string_view, std::size_t> found;
  const std::span<const Node> nodes = structure.nodes();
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

// Nothing unless the node is a list or tuple of numbers alone.
std::optional<std::vector<Value>> numbers_at(const Tree& item, std::size_t index) {
  const std::span<const Node> nodes = item.structure.nodes();
  const Node& node = nodes[index];
  if (node.kind != NodeKind::kList && node.kind != NodeKind::kTuple) return std::nullopt;
  std::vector<Value> numbers;
  for (const Node& child : nodes.subspan(index + 1, node.end - index - 1)) {
    if (child.kind != NodeKind::kLeaf) return std::nullopt;
    const Value* value = std::get_if<Value>(&item.leaves[child.first_leaf]);
    if (value == nullptr || !number_type(*value)) return std::nullopt;
    numbers.push_back(*value);
  }
  return numbers;
}

}  // namespace

std::optional<Shape> ragged_dims(const Leaf& leaf, const LeafRule& rule, Join join) {
  if (rule.pad == nullptr || std::holds_alternative<Value>(leaf)) return std::nullopt;
  const Array* array = std::get_if<Array>(&leaf);
  if (array == nullptr)
    throw BatchError("only a dense array can be padded here, not " + describe(leaf));
  if (array->kind == ArrayKind::kBatchSize) {
    throw BatchError("a container with a batch size cannot hold padded leaves");
  }
  const bool stacks = join.mode == JoinMode::kStack;
  const std::int64_t rank = array->rank() - (stacks ? 0 : 1);
  if (has_dims(*rule.pad, rank)) return rule.pad->dims_for(rank);
  if (!rule.is_named) return std::nullopt;
  throw BatchError(fmt::format("{} lacks the dims {} to be padded on{}", describe(leaf),
                               rule.pad->dims ? describe(*rule.pad->dims) : "",
                               stacks ? "" : ", which are counted without the joined dim"));
}

Extents measure(const Tree& item, Join join, std::span<const LeafRule> rules) {
  Extents extents;
  if (std::ranges::none_of(rules, &LeafRule::pad)) return extents;
  for (const std::size_t i : item.structure.sorted_leaves()) {
    try {
      if (const std::optional<Shape> dims = ragged_dims(item.leaves[i], rules[i], join)) {
        extents.add_leaf(padded_sizes(std::get<Array>(item.leaves[i]), *dims, *rules[i].pad, join));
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
  const std::span<const Node> nodes = item.structure.nodes();
  for (const auto& [path, named] : find_nodes(item.structure, pads)) {
    for (std::size_t node = named; node < nodes[named].end; ++node) {
      // Below a path, a tuple is more likely a record than a sequence.
      if (node != named && nodes[node].kind != NodeKind::kList) continue;
      if (const auto numbers = numbers_at(item, node)) tensors.emplace(node, to_array(*numbers));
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

void check_pad_paths(const Structure& structure, const PadRules& pads) {
  const auto found = find_nodes(structure, pads);
  for (const auto& [path, pad] : pads) {
    if (!found.contains(path))
      throw BatchError(fmt::format("pad names '{}', which the item lacks", path));
  }
}

}  // namespace oxcart
