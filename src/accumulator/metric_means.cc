#include "accumulator/metric_means.h"

#include <fmt/format.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "groups/collectives/arithmetic.h"
#include "groups/collectives/outline.h"
#include "groups/collectives/reduction.h"
#include "oxcart/tree/detail/elements.h"

namespace oxcart {
namespace {

bool is_none(const Leaf& leaf) {
  const auto* value = std::get_if<Value>(&leaf);
  return value != nullptr && std::holds_alternative<std::monostate>(*value);
}

std::optional<Array> number_in(const Leaf& leaf) {
  if (const auto* array = std::get_if<Array>(&leaf)) {
    if (kind_of(array->dtype.scalar) == NumberKind::kNone) return std::nullopt;
    Array number = widest(*array);
    number.kind = ArrayKind::kTensor;
    return number;
  }
  const auto* value = std::get_if<Value>(&leaf);
  const std::optional<double> real = value != nullptr ? as_real(*value) : std::nullopt;
  if (!real) return std::nullopt;
  return Array::of<double>({*real}, {});
}

// Of the mean of such leaves.
ElementType mean_type(const Leaf& leaf) {
  const auto* array = std::get_if<Array>(&leaf);
  return array != nullptr && is_inexact(*array) ? array->dtype.scalar : ElementType::kFloat64;
}

// One of the two, and an array if either is, in a dtype that holds both.
Leaf promoted(const Leaf& ours, const Leaf& theirs) {
  const Leaf& leaf = std::holds_alternative<Array>(ours) ? ours : theirs;
  const ElementType type = promote_types(mean_type(ours), mean_type(theirs));
  if (type == mean_type(leaf)) return leaf;
  const auto& narrow = std::get<Array>(leaf);
  return type == ElementType::kUndefined ? widest(narrow) : as_type(narrow, type);
}

bool is_mapping(NodeKind kind) {
  return kind == NodeKind::kDict || kind == NodeKind::kOrderedDict || kind == NodeKind::kCustomDict;
}

// A node of one of the trees that are being merged.
struct MetricNode {
  const TreeNode& node() const { return metrics->like.structure.nodes()[index]; }
  const Leaf& leaf() const { return metrics->like.leaves.at(node().first_leaf); }
  const WeightedMean& mean() const { return metrics->means.at(node().first_leaf); }
  bool is_absent() const { return node().kind == NodeKind::kLeaf && is_none(leaf()); }

  /// By key, or by position.
  std::vector<std::pair<std::string, MetricNode>> children() const {
    std::vector<std::pair<std::string, MetricNode>> found;
    for (MetricNode child{metrics, index + 1}; child.index < node().end;
         child.index = child.node().end) {
      found.emplace_back(
          has_keys(node().kind) ? std::string(child.node().key) : std::to_string(found.size()),
          child);
    }
    return found;
  }

  const MetricMeans* metrics;
  std::size_t index;
};

class MetricMerger {
 public:
  void merge(const MetricNode& ours, const MetricNode& theirs) {
    if (theirs.is_absent()) return copy(ours);
    if (ours.is_absent()) return copy(theirs);
    const TreeNode& a = ours.node();
    const TreeNode& b = theirs.node();
    if (a.kind != b.kind || a.type_name != b.type_name) {
      if (!is_mapping(a.kind) || !is_mapping(b.kind)) refuse(ours, "containers");
      TreeNode plain;
      plain.kind = NodeKind::kDict;
      return merge_children(plain, ours, theirs);
    }
    if (!has_keys(a.kind) && a.arity != b.arity) refuse(ours, "containers");
    if (a.kind != NodeKind::kLeaf) return merge_children(a, ours, theirs);
    if (!means_.emplace_back(ours.mean()).add(theirs.mean())) refuse(ours, "shapes");
    like_.leaf(promoted(ours.leaf(), theirs.leaf()));
  }

  MetricMeans finish() && { return {std::move(like_).finish(), std::move(means_)}; }

 private:
  void merge_children(const TreeNode& node, const MetricNode& ours, const MetricNode& theirs) {
    auto children = ours.children();
    const std::map<std::string, MetricNode> own(children.begin(), children.end());
    std::map<std::string, MetricNode> shared;
    for (const auto& child : theirs.children()) {
      if (own.contains(child.first)) {
        shared.insert(child);
      } else {
        children.push_back(child);
      }
    }
    like_.open(node.kind, children.size(), node.type_name, node.context);
    for (const auto& [key, child] : children) {
      if (has_keys(node.kind)) like_.key(key);
      const auto other = shared.find(key);
      other != shared.end() ? merge(child, other->second) : copy(child);
    }
  }

  void copy(const MetricNode& source) {
    like_.copy(source.metrics->like, source.index);
    for (MetricNode each = source; each.index < source.node().end; ++each.index) {
      if (each.node().kind == NodeKind::kLeaf) means_.push_back(each.mean());
    }
  }

  [[noreturn]] static void refuse(const MetricNode& where, std::string_view what) {
    throw BatchError(fmt::format("the metrics of one step have different {} at {}", what,
                                 quote_path(where.metrics->like.structure.node_path(where.index))));
  }

  TreeBuilder like_;
  std::vector<WeightedMean> means_;
};

}  // namespace

MetricMeans MetricMeans::of(const Tree& tree, std::int64_t samples) {
  check_leaves(tree);
  if (samples == 0) return {};
  MetricMeans metrics{capture(tree), {}};
  for (const Leaf& leaf : metrics.like.leaves) {
    std::optional<Array> number = number_in(leaf);
    if (!number && !is_none(leaf)) {
      throw BatchError(fmt::format("metrics must be numbers or dense arrays, but {} is {}",
                                   quote_path(tree.structure.leaf_path(metrics.means.size())),
                                   describe(leaf)));
    }
    metrics.means.push_back({samples, std::move(number)});
  }
  return metrics;
}

MetricMeans MetricMeans::merged(const MetricMeans& other) const {
  MetricMerger merger;
  merger.merge({this, 0}, {&other, 0});
  return std::move(merger).finish();
}

Tree MetricMeans::result() const {
  Tree tree = like;
  for (std::size_t i = 0; i < tree.leaves.size(); ++i) {
    const std::optional<Array>& mean = means.at(i).value;
    auto* array = std::get_if<Array>(&tree.leaves[i]);
    if (!mean || (array != nullptr && array->kind == ArrayKind::kBatchSize)) continue;
    if (array == nullptr) {
      if (element_count(mean->sizes) != 1) throw_malformed("a member's metric is no number");
      tree.leaves[i] = static_cast<double>(load_element(mean->dtype.scalar, mean->data).real());
      continue;
    }
    const ArrayKind kind = array->kind;
    *array = as_type(*mean, mean_type(tree.leaves[i])).clone();
    array->kind = kind;
  }
  return tree;
}

}  // namespace oxcart
