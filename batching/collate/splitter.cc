#include "oxcart/batching/splitter.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "collate/ambiguity.h"
#include "oxcart/batching/batch_builder.h"
#include "ragged/padded_node.h"
#include "ragged/sparse.h"

namespace oxcart {
namespace {

constexpr Join kRows{JoinMode::kCat, 0};

// The leaves that go to every caller whole have none.
std::optional<std::int64_t> rows_of(const Leaf& leaf) {
  if (const auto* array = std::get_if<Array>(&leaf); array != nullptr && array->rank() == 0) {
    throw BatchError(
        fmt::format("{} has no dim 0 to split along. {}", describe(leaf), kUseEachOrSame));
  }
  if (!joined_dim(leaf, kRows)) return std::nullopt;
  if (const auto* sparse = std::get_if<Composite>(&leaf)) check_coo(*sparse);
  return shape_of(leaf)[0];
}

// Copies the subtree at `node`, less the Same nodes in it.
void add_whole(TreeBuilder& out, const Tree& tree, std::size_t node) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  out.rebuild(tree.structure, node, [&](std::size_t at) {
    if (is_same_node(nodes[at])) {
      add_whole(out, tree, at + 1);
    } else if (nodes[at].kind == NodeKind::kLeaf) {
      out.leaf(Leaf(tree.leaves[nodes[at].first_leaf]));
    } else {
      return false;
    }
    return true;
  });
}

std::string digest_of(const Array& array) {
  const Array dense = array.is_contiguous() ? array : array.clone();
  return fmt::format("{:x}", std::hash<std::string_view>{}({dense.data, dense.nbytes()}));
}

// Replaces each array from a Same by a digest, so that it is compared and not joined.
Tree with_digests(const Share& share) {
  Tree tree = share.tree;
  for (std::size_t i = 0; i < share.dealt.size(); ++i) {
    Leaf& leaf = tree.leaves[i];
    if (share.dealt[i] != Dealt::kFromSame || std::holds_alternative<Value>(leaf)) continue;
    std::string text = describe(leaf) + ", hash ";
    if (const auto* composite = std::get_if<Composite>(&leaf)) {
      for (const Array& part : composite->parts) text += digest_of(part);
    } else {
      text += digest_of(std::get<Array>(leaf));
    }
    leaf = Value(std::move(text));
  }
  return tree;
}

Tree join_rows(std::span<const Tree> parts, std::int64_t rows) {
  const Tree& first = parts.front();
  const std::vector<LeafRule> rules(first.leaves.size(), {ValueMode::kSame});
  const bool has_rows = std::ranges::any_of(
      first.leaves, [](const Leaf& leaf) { return joined_dim(leaf, kRows).has_value(); });
  BufferPool pool;
  BatchBuilder whole(first, kRows, rules, rows, pool);
  CopyPlan plan;
  for (const Tree& part : parts) {
    const std::int64_t count = has_rows ? count_rows(part, kRows) : 0;
    whole.check(part);
    if (count > whole.room()) throw BatchError("they have more rows than the call");
    whole.append(part, 0, count, plan);
  }
  if (has_rows && whole.room() > 0) throw BatchError("they have fewer rows than the call");
  plan.run();
  return whole.finish();
}

}  // namespace

const Failure* Share::failure() const {
  for (std::size_t i = 0; i < dealt.size(); ++i) {
    const Failure* found = std::get_if<Failure>(std::get_if<Value>(&tree.leaves[i]));
    if (found != nullptr) return found;
  }
  return nullptr;
}

Splitter::Splitter(const Tree& result, JoinMode mode, std::int64_t rows, std::size_t calls,
                   IsFromCall is_from_call, KnownRecords* records)
    : result_(result), mode_(mode) {
  check_leaves(result);
  const std::span<const TreeNode> nodes = result.structure.nodes();
  std::size_t at = 0;
  try {
    while (at < nodes.size()) {
      check(at, rows, calls);
      const bool is_settled =
          items_.contains(at) || padded_.contains(at) || is_same_node(nodes[at]);
      if (!is_settled) check_unambiguous(result, at, rows, calls, is_from_call, records);
      at = is_settled ? nodes[at].end : at + 1;
    }
  } catch (const BatchError& error) {
    throw BatchError(fmt::format("cannot split the handler's result at {}: {}",
                                 quote_path(result.structure.node_path(at)), error.what()));
  }
}

Splitter::~Splitter() = default;

void Splitter::check(std::size_t index, std::int64_t rows, std::size_t calls) {
  const std::span<const TreeNode> nodes = result_.structure.nodes();
  const TreeNode& node = nodes[index];
  if (node.kind == NodeKind::kEach) {
    if (node.arity != calls) {
      throw BatchError(fmt::format("expected an Each of {} items, but got {}", calls, node.arity));
    }
    std::vector<std::size_t>& items = items_[index];
    for (std::size_t item = index + 1; item < node.end; item = nodes[item].end)
      items.push_back(item);
  } else if (is_same_node(node)) {
    has_same_ = true;
  } else if (is_padded_node(node, result_.structure)) {
    auto layout = std::make_unique<const RaggedLayout>(layout_of_padded_node(node, result_));
    if (layout->rows() != rows) {
      throw BatchError(
          fmt::format("expected a Padded of {} rows, but got {}", rows, layout->rows()));
    }
    padded_.emplace(index, std::move(layout));
  } else if (node.kind == NodeKind::kLeaf) {
    const Leaf& leaf = result_.leaves[node.first_leaf];
    if (rows_of(leaf).value_or(rows) != rows) {
      throw BatchError(fmt::format("expected {} rows on dim 0, but got {}. {}", rows,
                                   describe(leaf), kUseEachOrSame));
    }
  }
}

Share Splitter::share(std::size_t call, std::int64_t first_row, std::int64_t rows) const {
  if (items_.empty() && padded_.empty() && !has_same_) {
    Share share{{result_.structure, {}}, {}};
    share.tree.leaves.reserve(result_.leaves.size());
    for (const Leaf& leaf : result_.leaves) share.tree.leaves.push_back(cut(leaf, first_row, rows));
    return share;
  }

  const std::span<const TreeNode> nodes = result_.structure.nodes();
  TreeBuilder out;
  std::vector<Dealt> dealt;
  const auto deal_whole = [&](std::size_t node, Dealt how) {
    add_whole(out, result_, node);
    dealt.insert(dealt.end(), leaves_under(result_, node).size(), how);
  };
  out.rebuild(result_.structure, 0, [&](std::size_t node) {
    if (nodes[node].kind == NodeKind::kEach) {
      deal_whole(items_.at(node)[call], Dealt::kFromEach);
    } else if (is_same_node(nodes[node])) {
      deal_whole(node, Dealt::kFromSame);
    } else if (padded_.contains(node)) {
      out.leaf(trim(node, first_row, rows));
      dealt.push_back(Dealt::kByRows);
    } else if (nodes[node].kind == NodeKind::kLeaf) {
      out.leaf(cut(result_.leaves[nodes[node].first_leaf], first_row, rows));
      dealt.push_back(Dealt::kByRows);
    } else {
      return false;
    }
    return true;
  });
  return {std::move(out).finish(), std::move(dealt)};
}

Leaf Splitter::cut(const Leaf& leaf, std::int64_t first_row, std::int64_t rows) const {
  if (!joined_dim(leaf, kRows)) return leaf;
  if (const auto* sparse = std::get_if<Composite>(&leaf)) {
    if (mode_ == JoinMode::kStack) return select_coo(*sparse, first_row);
    return narrow_coo(*sparse, 0, first_row, rows, sparse->parts.back().device);
  }
  const auto& whole = std::get<Array>(leaf);
  if (mode_ == JoinMode::kCat) return whole.narrow(0, first_row, rows);
  Array part = whole.select(0, first_row);
  if (part.kind == ArrayKind::kNumpy && part.rank() == 0) part.kind = ArrayKind::kNumpyScalar;
  return part;
}

// A call of several rows gets the size of its largest.
Array Splitter::trim(std::size_t node, std::int64_t first_row, std::int64_t rows) const {
  const RaggedLayout& layout = *padded_.at(node);
  const Raggedness& form = layout.form;
  const Leaf& data = result_.leaves[result_.structure.nodes()[node].first_leaf + kPaddedData];
  Array part = std::get<Array>(data).narrow(form.batch_dim, first_row, rows);
  for (std::size_t i = 0; i < form.dims.size() && rows > 0; ++i) {
    std::int64_t size = 0;
    for (std::int64_t row = first_row; row < first_row + rows; ++row) {
      size = std::max(size, layout.sizes[row * form.dims.size() + i]);
    }
    const std::int64_t dim = form.data_dim(form.dims[i]);
    part = part.narrow(dim, form.side == Side::kLeft ? part.sizes[dim] - size : 0, size);
  }
  return mode_ == JoinMode::kStack ? part.select(form.batch_dim, 0) : part;
}

Tree rejoin(std::span<const Share> shares, std::int64_t rows) {
  std::vector<Tree> parts;
  parts.reserve(shares.size());
  for (const Share& share : shares) parts.push_back(with_digests(share));
  try {
    Tree whole = join_rows(parts, rows);
    const Share& first = shares.front();
    for (std::size_t i = 0; i < first.dealt.size(); ++i) {
      if (first.dealt[i] == Dealt::kFromSame) whole.leaves[i] = first.tree.leaves[i];
    }
    return whole;
  } catch (const BatchError& error) {
    throw BatchError(
        fmt::format("the call was split over {} batches, whose results cannot be "
                    "joined: {}",
                    shares.size(), error.what()));
  }
}

}  // namespace oxcart
