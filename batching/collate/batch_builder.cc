#include "oxcart/batching/batch_builder.h"

#include <fmt/format.h>

#include <new>

#include "collate/column.h"
#include "oxcart/tree/detail/framework.h"

namespace oxcart {

BatchBuilder::BatchBuilder(const Tree& first, Join join, std::span<const LeafRule> rules,
                           std::int64_t capacity, BufferPool& pool, ItemLife items)
    : structure_(first.structure), join_(join), capacity_(capacity) {
  columns_.reserve(first.leaves.size());
  const auto refusal = [&](std::string_view why) {
    const std::size_t leaf = columns_.size();
    return BatchError(fmt::format("cannot make a batch of {} from {} at {}: {}", capacity,
                                  describe(first.leaves[leaf]),
                                  quote_path(structure_.leaf_path(leaf)), why));
  };
  try {
    for (std::size_t i = 0; i < first.leaves.size(); ++i) {
      columns_.push_back(Column::like(first.leaves[i], rules[i], {join, capacity, pool, items}));
    }
  } catch (const std::bad_alloc&) {
    throw refusal("there is not enough memory");
  } catch (const std::exception& error) {
    throw refusal(Framework::current().message_of(error).value_or(error.what()));
  }
}

BatchBuilder::~BatchBuilder() = default;

// Calls `visit(column index, leaf)`, pairing leaves by key where the item's order differs.
template <typename Visit>
void BatchBuilder::pair_leaves(const Tree& item, const Visit& visit) const {
  if (item.structure == structure_) {
    for (std::size_t i = 0; i < columns_.size(); ++i) visit(i, item.leaves[i]);
    return;
  }
  const std::span<const std::size_t> ours = structure_.sorted_leaves();
  const std::span<const std::size_t> theirs = item.structure.sorted_leaves();
  for (std::size_t i = 0; i < ours.size(); ++i) visit(ours[i], item.leaves[theirs[i]]);
}

void BatchBuilder::check(const Tree& item) const {
  if (!structure_.matches(item.structure)) {
    throw BatchError(fmt::format("item {} differs from the batch in structure {}", items_,
                                 structure_.difference(item.structure)));
  }
  pair_leaves(item, [this](std::size_t i, const Leaf& leaf) {
    if (columns_[i]->fits(leaf)) return;
    throw BatchError(fmt::format("item {} does not fit the batch at {}: expected {}, but got {}",
                                 items_, quote_path(structure_.leaf_path(i)),
                                 columns_[i]->expected(), describe(leaf)));
  });
}

void BatchBuilder::append(const Tree& item, std::int64_t offset, std::int64_t count,
                          CopyPlan& plan) {
  pair_leaves(item, [&](std::size_t i, const Leaf& leaf) {
    columns_[i]->append(leaf, {offset, rows_, count}, plan);
  });
  rows_ += count;
  ++items_;
}

void BatchBuilder::fill(CopyPlan& plan) {
  if (rows_ == 0 || room() == 0) return;
  for (const auto& column : columns_) column->fill(rows_, room(), plan);
  rows_ = capacity_;
}

Tree BatchBuilder::finish() {
  TreeBuilder out;
  const std::span<const TreeNode> nodes = structure_.nodes();
  out.rebuild(structure_, 0, [&](std::size_t node) {
    if (nodes[node].kind != NodeKind::kLeaf) return false;
    columns_[nodes[node].first_leaf]->finish(rows_, out);
    return true;
  });
  return std::move(out).finish();
}

Positions BatchBuilder::positions() const {
  Positions total;
  for (const auto& column : columns_) {
    total.real += column->positions().real;
    total.all += column->positions().all;
  }
  return total;
}

}  // namespace oxcart
