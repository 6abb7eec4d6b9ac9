#include "state/state_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace oxcart {
namespace {

bool can_be_on_gpu(const Array& array) {
  return array.kind != ArrayKind::kBatchSize && array.dtype.numpy.empty();
}

// Null unless the leaf is a value that can be copied and compared.
const Value* as_plain(const Leaf* leaf) {
  const auto* const value = std::get_if<Value>(leaf);
  return value != nullptr && !std::holds_alternative<Opaque>(*value) ? value : nullptr;
}

bool is_plain(const Tree& tree) {
  return std::ranges::all_of(tree.leaves,
                             [](const Leaf& leaf) { return as_plain(&leaf) != nullptr; });
}

std::string describe_node(const Tree& tree, std::size_t node) {
  const TreeNode& at = tree.structure.nodes()[node];
  if (at.kind == NodeKind::kLeaf) return describe(tree.leaves[at.first_leaf]);
  return at.kind == NodeKind::kEach ? fmt::format("an Each of {}", at.arity) : "a container";
}

// A slot for each row of the owners. `has_slot` is given an owner's index, and a row of that owner.
template <typename HasSlot>
std::vector<std::int64_t> slots_of(StateStore::Owners owners, const HasSlot& has_slot) {
  std::vector<std::int64_t> slots;
  slots.reserve(owners.size());
  for (std::size_t i = 0; i < owners.size(); ++i) {
    for (std::size_t row = 0; row < owners[i]->slots.size(); ++row) {
      slots.push_back(has_slot(i, row) ? owners[i]->slots[row] : Slab::kNoSlot);
    }
  }
  return slots;
}

}  // namespace

StateStore::StateStore(const State& state, bool is_batched, std::optional<ArrayDevice> device)
    : is_batched_(is_batched), is_on_gpu_(device.has_value()), make_(state.initial.make) {
  const Tree& given = state.initial.tree;
  // With no arrays and no batch, nothing needs the state to keep its form.
  if (!make_ && !is_batched && is_plain(given)) make_ = [given] { return given; };
  if (make_) {
    add_item();
    return;
  }
  const Tree initial = is_batched ? with_numbers_as_arrays(given) : given;
  set_outline(initial);
  for (const std::size_t node : StateOutline(initial, false).nodes) {
    const TreeNode& at = initial.structure.nodes()[node];
    const auto refusal = [&](std::string_view why) {
      return std::invalid_argument(fmt::format("the initial state has {} at {}, {}",
                                               describe_node(initial, node),
                                               quote_path(initial.structure.node_path(node)), why));
    };
    const Leaf* const leaf = at.kind == NodeKind::kLeaf ? &initial.leaves[at.first_leaf] : nullptr;
    if (const auto* array = std::get_if<Array>(leaf)) {
      const std::int64_t rank = array->rank() + (array->kind == ArrayKind::kBatchSize ? 0 : 1);
      if (is_batched && (state.dim >= rank || state.dim < -rank)) {
        throw refusal(fmt::format("where rows cannot go on dim {}", state.dim));
      }
      add_array(*array, state.dim < 0 ? state.dim + rank : state.dim, device);
    } else if (const Value* value = as_plain(leaf)) {
      is_batched ? columns_.push_back({.value = *value}) : add_item(*value);
    } else {
      throw refusal("which is no dense array. Give a function that makes such a state");
    }
  }
}

StateStore::StateStore(const Tree& batch, std::optional<ArrayDevice> device)
    : is_batched_(true), is_on_gpu_(device.has_value()) {
  set_outline(batch);
  for (const std::size_t node : StateOutline(batch, false).nodes) {
    const TreeNode& at = batch.structure.nodes()[node];
    const Leaf* const leaf = at.kind == NodeKind::kLeaf ? &batch.leaves[at.first_leaf] : nullptr;
    const auto* const array = std::get_if<Array>(leaf);
    if (leaf == nullptr) {
      add_item();
    } else if (array != nullptr && array->rank() > 0 && array->sizes[0] > 0) {
      add_array(array->select(0, 0), 0, device);
    } else if (const Value* value = as_plain(leaf)) {
      columns_.push_back({.value = *value});
    } else {
      throw BatchError(fmt::format(
          "the handler's state has {} at {}, which is no dense array with a row for each call. Put "
          "it in an Each",
          describe(*leaf), quote_path(batch.structure.node_path(node))));
    }
  }
}

void StateStore::set_outline(const Tree& tree) {
  outline_ = StateOutline(tree, false).structure;
  loose_outline_ = StateOutline(tree, true).structure;
}

void StateStore::add_array(const Array& row, std::int64_t dim, std::optional<ArrayDevice> device) {
  Array kept = row.to(device && can_be_on_gpu(row) ? *device : row.device);
  if (!kept.device.is_cpu()) kept.kind = ArrayKind::kTensor;
  columns_.push_back({.slab = std::make_unique<Slab>(
                          std::move(kept), is_batched_ ? std::optional(dim) : std::nullopt)});
}

void StateStore::add_item(Value initial) {
  columns_.push_back({.item = item_count_++, .value = std::move(initial)});
}

Tree StateStore::gather(Owners owners, std::int64_t rows, std::optional<ArrayDevice> device) {
  std::vector<std::int64_t> slots =
      slots_of(owners, [&](std::size_t i, std::size_t row) { return !owners[i]->is_new[row]; });
  slots.resize(rows, slots.back());
  const std::span<const TreeNode> nodes = outline_.nodes();
  TreeBuilder out;
  out.rebuild(outline_, 0, [&](std::size_t node) {
    if (nodes[node].kind != NodeKind::kLeaf) return false;
    const Column& column = columns_[nodes[node].first_leaf];
    if (column.slab) {
      Array batch = column.slab->gather(slots, buffers_);
      const ArrayDevice target = device.value_or(kCpu);
      const bool moves = is_on_gpu_ && target != batch.device && can_be_on_gpu(batch);
      out.leaf(moves ? batch.to(target) : std::move(batch));
    } else if (column.item) {
      if (is_batched_) out.open(NodeKind::kEach, owners.size());
      for (const StateRows* owner : owners) add_item_of(column, *owner, out);
    } else {
      out.leaf(Value(column.value));
    }
    return true;
  });
  return std::move(out).finish();
}

// Arrays are copied, since the handler may write to them and then fail.
void StateStore::add_item_of(const Column& column, const StateRows& owner, TreeBuilder& out) const {
  if (!owner.is_new.front()) return out.copy(clone(owner.items.at(column.item.value())), 0);
  make_ ? out.copy(clone(make_()), 0) : out.leaf(Value(column.value));
}

StateStore::Update StateStore::check(Tree state, Owners owners, std::int64_t rows) {
  std::vector<std::size_t> nodes(columns_.size());
  if (!make_) {
    const StateOutline outline(state, true);
    if (!loose_outline_.matches(outline.structure)) {
      throw BatchError(
          fmt::format("the handler's state differs from the one that is kept in structure {}. Its "
                      "form is fixed, and a list counts as a tuple",
                      loose_outline_.difference(outline.structure)));
    }
    const std::span<const std::size_t> ours = loose_outline_.sorted_leaves();
    const std::span<const std::size_t> theirs = outline.structure.sorted_leaves();
    for (std::size_t i = 0; i < ours.size(); ++i) nodes[ours[i]] = outline.nodes[theirs[i]];
  }
  for (std::size_t i = 0; i < nodes.size(); ++i)
    check(columns_[i], state, nodes[i], owners.size(), rows);
  const std::vector<std::int64_t> slots = slots_of(owners, [](auto, auto) { return true; });
  for (const Column& column : columns_) {
    if (column.slab) column.slab->reserve(slots);
  }
  return {std::move(state), std::move(nodes)};
}

void StateStore::check(const Column& column, const Tree& state, std::size_t node,
                       std::size_t owners, std::int64_t rows) const {
  const TreeNode& at = state.structure.nodes()[node];
  const Leaf* const leaf = at.kind == NodeKind::kLeaf ? &state.leaves[at.first_leaf] : nullptr;
  std::string expected;
  if (column.slab) {
    const Array like = column.slab->batch_like(rows);
    const auto* const array = std::get_if<Array>(leaf);
    if (array != nullptr && array->dtype == like.dtype && array->sizes == like.sizes) return;
    expected = describe(like);
  } else if (column.item) {
    if (!is_batched_ || (at.kind == NodeKind::kEach && at.arity == owners)) return;
    expected = fmt::format("an Each of {}", owners);
  } else {
    const Value* const value = as_plain(leaf);
    if (value != nullptr && identical(*value, column.value)) return;
    expected = describe(column.value) + " (a plain value is the same for all rows, and for good)";
  }
  throw BatchError(fmt::format("the handler's state does not fit at {}: expected {}, but got {}",
                               quote_path(state.structure.node_path(node)), expected,
                               describe_node(state, node)));
}

void StateStore::scatter(const Update& update, Owners owners, const std::vector<bool>& is_kept) {
  const std::span<const TreeNode> nodes = update.state.structure.nodes();
  const std::vector<std::int64_t> slots =
      slots_of(owners, [&](std::size_t i, std::size_t /*row*/) { return is_kept[i]; });
  for (std::size_t at = 0; at < columns_.size(); ++at) {
    const Column& column = columns_[at];
    const std::size_t node = update.nodes[at];
    if (column.slab) {
      column.slab->scatter(std::get<Array>(update.state.leaves[nodes[node].first_leaf]), slots);
    }
    if (!column.item) continue;
    for (std::size_t i = 0, item = is_batched_ ? node + 1 : node; i < owners.size(); ++i) {
      owners[i]->items.resize(item_count_);
      if (is_kept[i]) owners[i]->items[*column.item] = clone(subtree(update.state, item));
      item = nodes[item].end;
    }
  }
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (is_kept[i]) std::fill(owners[i]->is_new.begin(), owners[i]->is_new.end(), false);
  }
}

}  // namespace oxcart
