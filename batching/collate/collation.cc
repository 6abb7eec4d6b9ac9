#include "oxcart/batching/collation.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "oxcart/batching/ragged_items.h"
#include "ragged/sparse.h"

namespace oxcart {
namespace {

struct RuleFinder {
  void visit(std::size_t node, const std::string& path, LeafRule rule) {
    if (const auto mode = values.by_path.find(path); mode != values.by_path.end())
      rule.values = mode->second;
    const auto pad = pads.find(path);
    rule.is_named = pad != pads.end();
    if (rule.is_named) rule.pad = &pad->second;
    if (nodes[node].kind == NodeKind::kLeaf) rules[nodes[node].first_leaf] = rule;
    std::size_t position = 0;
    for (std::size_t child = node + 1; child < nodes[node].end; child = nodes[child].end) {
      visit(child, child_path(path, nodes[child].key, position++), rule);
    }
  }

  std::span<const TreeNode> nodes;
  const ValueRules& values;
  const PadRules& pads;
  std::vector<LeafRule>& rules;
};

// The finaliser of SplitMix64.
void mix(std::uint64_t& hash, std::uint64_t value) {
  hash = (hash ^ value) + 0x9e3779b97f4a7c15;
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
  hash ^= hash >> 31;
}

void mix_form(std::uint64_t& hash, const Leaf& leaf, const LeafRule& rule, Join join) {
  const std::optional<Shape> ragged = ragged_dims(leaf, rule, join);
  const Composite* sparse = std::get_if<Composite>(&leaf);
  const Array& array = sparse != nullptr ? sparse->parts.back() : std::get<Array>(leaf);
  // NumPy's scalars and its arrays both stack into an array, and a Padded always holds tensors.
  const ArrayKind kind = ragged                                  ? ArrayKind::kTensor
                         : array.kind == ArrayKind::kNumpyScalar ? ArrayKind::kNumpy
                                                                 : array.kind;
  mix(hash, static_cast<std::uint64_t>(kind) << 16 |
                static_cast<std::uint64_t>(array.dtype.scalar) << 8 | array.sizes.size());
  if (!array.dtype.numpy.empty()) {
    mix(hash, std::hash<std::string>{}(array.dtype.numpy) + array.dtype.itemsize);
  }
  const std::int64_t free_dim =
      join.mode == JoinMode::kCat ? joined_dim(leaf, join).value_or(-1) : -1;
  Shape row = shape_of(leaf);
  if (free_dim >= 0) row.erase(row.begin() + free_dim);
  if (ragged) {
    for (const std::int64_t dim : *ragged) row[dim] = -1;
  }
  for (const std::int64_t size : row) mix(hash, size);
}

}  // namespace

std::vector<LeafRule> resolve_rules(const Structure& structure, const ValueRules& values,
                                    const PadRules& pads) {
  const LeafRule fallback{values.fallback};
  std::vector<LeafRule> rules(structure.leaf_count(), fallback);
  if (!values.by_path.empty() || !pads.empty()) {
    RuleFinder{structure.nodes(), values, pads, rules}.visit(0, {}, fallback);
  }
  return rules;
}

std::optional<std::int64_t> joined_dim(const Leaf& leaf, Join join) {
  if (std::holds_alternative<Value>(leaf)) return std::nullopt;
  if (const auto* composite = std::get_if<Composite>(&leaf);
      composite != nullptr && composite->kind != CompositeKind::kCoo) {
    throw BatchError(describe(leaf) + " cannot be batched; dense and sparse COO ones can");
  }
  const auto rank =
      static_cast<std::int64_t>(shape_of(leaf).size()) + (join.mode == JoinMode::kStack ? 1 : 0);
  if (const auto* array = std::get_if<Array>(&leaf);
      array != nullptr && array->kind == ArrayKind::kBatchSize) {
    if (join.dim < 0 && array->rank() > 1) {
      throw BatchError("a container with a batch size needs a dim that is not negative");
    }
    return join.dim >= 0 && join.dim < rank - 1 ? std::optional(join.dim) : std::nullopt;
  }
  if (join.dim < -rank || join.dim >= rank) {
    throw BatchError(fmt::format("cannot {} {} on dim {}",
                                 join.mode == JoinMode::kStack ? "stack" : "cat", describe(leaf),
                                 join.dim));
  }
  return join.dim < 0 ? join.dim + rank : join.dim;
}

std::int64_t count_rows(const Tree& item, Join join, std::span<const LeafRule> rules) {
  check_leaves(item);
  const auto path = [&item](std::size_t leaf) {
    return quote_path(item.structure.leaf_path(leaf));
  };
  std::optional<std::size_t> witness;
  std::int64_t rows = 1;
  for (std::size_t i = 0; i < item.leaves.size(); ++i) {
    const Leaf& leaf = item.leaves[i];
    const bool always_fits = join.mode == JoinMode::kStack && join.dim == 0;
    if (always_fits && !std::holds_alternative<Composite>(leaf)) continue;
    if (!rules.empty() && is_stacked_number(leaf, rules[i])) continue;
    std::optional<std::int64_t> dim;
    try {
      dim = joined_dim(leaf, join);
      if (const auto* sparse = std::get_if<Composite>(&leaf)) check_coo(*sparse);
    } catch (const std::runtime_error& error) {
      throw BatchError(fmt::format("at {}: {}", path(i), error.what()));
    }
    if (!dim || join.mode == JoinMode::kStack) continue;
    const std::int64_t size = shape_of(leaf)[*dim];
    if (witness && size != rows) {
      throw BatchError(fmt::format("at {}: expected {} rows on dim {}, as at {}, but got {}",
                                   path(i), rows, join.dim, path(*witness), describe(leaf)));
    }
    witness = witness.value_or(i);
    rows = size;
  }
  if (join.mode == JoinMode::kCat) {
    const std::span<const TreeNode> nodes = item.structure.nodes();
    if (const auto each = std::ranges::find(nodes, NodeKind::kEach, &TreeNode::kind);
        each != nodes.end()) {
      throw BatchError(
          fmt::format("at {}: cat cannot tell which rows the items of an Each belong to",
                      quote_path(item.structure.node_path(each - nodes.begin()))));
    }
  }
  if (join.mode == JoinMode::kCat && !witness) {
    throw BatchError("cat needs an array leaf to count rows by, and the item has none");
  }
  return rows;
}

void check_spread(const Tree& item, std::int64_t rows, std::int64_t batch_size) {
  constexpr std::int64_t kFewBatches = 1 << 16;
  constexpr std::int64_t kMaxRows = std::int64_t{1} << 40;  // Sums of rows must not overflow.
  if (rows <= kFewBatches) return;
  std::size_t bytes = 0;
  for (const Leaf& leaf : item.leaves) {
    if (const auto* array = std::get_if<Array>(&leaf)) bytes += array->nbytes();
    if (const auto* sparse = std::get_if<Composite>(&leaf)) bytes += sparse->parts[0].nbytes();
  }
  const std::int64_t batches = rows / batch_size;
  if (rows > kMaxRows || (batches > kFewBatches && std::cmp_greater(batches, bytes))) {
    throw BatchError(fmt::format("{} rows are too many for an item of {} bytes, in batches of {}",
                                 rows, bytes, batch_size));
  }
}

Fingerprint fingerprint(const Tree& item, Join join, std::span<const LeafRule> rules) {
  std::uint64_t form = item.structure.sorted_hash();
  std::uint64_t values = 0;
  for (const std::size_t i : item.structure.sorted_leaves()) {
    const Leaf& leaf = item.leaves[i];
    if (is_stacked_number(leaf, rules[i])) {
      // One caller's float64 must not turn another's int or float32 into one.
      mix(form, std::variant_size_v<Leaf> + static_cast<std::uint64_t>(number_type(leaf).value()));
      continue;
    }
    mix(form, leaf.index());
    const Value* value = std::get_if<Value>(&leaf);
    if (value == nullptr) {
      mix_form(form, leaf, rules[i], join);
    } else if (must_match(*value, rules[i].values)) {
      mix(values, hash_value(*value));
    }
  }
  mix(values, form);
  return {form, values};
}

}  // namespace oxcart
