#include "replay/row_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "oxcart/base/copy_threads.h"
#include "oxcart/batching/exact_cast.h"
#include "oxcart/batching/staging.h"
#include "oxcart/tree/detail/elements.h"

namespace oxcart {
namespace {

constexpr std::int64_t kMaxRowBytes = std::int64_t{1} << 46;

bool is_none(const Leaf& leaf) {
  return std::get_if<std::monostate>(std::get_if<Value>(&leaf)) != nullptr;
}

bool is_list_of_numbers(const Tree& tree, std::size_t node) {
  const NodeKind kind = tree.structure.nodes()[node].kind;
  if (kind != NodeKind::kList && kind != NodeKind::kTuple && kind != NodeKind::kEach) return false;
  const std::span<const Leaf> leaves = leaves_under(tree, node);
  return !leaves.empty() && std::ranges::all_of(leaves, [](const Leaf& leaf) {
    if (const auto* array = std::get_if<Array>(&leaf)) return array->rank() == 0;
    const auto* value = std::get_if<Value>(&leaf);
    return std::get_if<double>(value) != nullptr || std::get_if<std::int64_t>(value) != nullptr ||
           std::get_if<bool>(value) != nullptr;
  });
}

[[noreturn]] void refuse_leaf(const Tree& tree, std::size_t leaf, std::string_view why) {
  throw BatchError(fmt::format("the replay cannot add {} at {}: {}", describe(tree.leaves[leaf]),
                               quote_path(tree.structure.leaf_path(leaf)), why));
}

// A size that is known here compiles to one move.
template <std::int64_t Bytes>
void copy_steps(std::span<const RowLayout::Item> items, std::int64_t offset,
                std::int64_t start_stride, std::int64_t bytes, char* target) {
  for (const auto& [row, step] : items) {
    std::memcpy(target, row + offset + step * start_stride, Bytes > 0 ? Bytes : bytes);
    target += bytes;
  }
}

// Each source is far from the cache. To read four at a time keeps more lines on their way.
void copy_long_steps(std::span<const RowLayout::Item> items, std::int64_t offset,
                     std::int64_t start_stride, std::int64_t bytes, char* target) {
  constexpr std::int64_t kLine = 64;
  constexpr std::int64_t kWays = 4;
  for (; std::ssize(items) >= kWays; items = items.subspan(kWays), target += kWays * bytes) {
    std::array<const char*, kWays> sources{};
    for (std::int64_t way = 0; way < kWays; ++way) {
      sources[way] = items[way].row + offset + items[way].step * start_stride;
    }
    for (std::int64_t next = 0; next < bytes; next += kLine) {
      const std::int64_t at = std::min(next, bytes - kLine);  // The last line may overlap.
      for (std::int64_t way = 0; way < kWays; ++way) {
        std::memcpy(target + way * bytes + at, sources[way] + at, kLine);
      }
    }
  }
  copy_steps<0>(items, offset, start_stride, bytes, target);
}

auto copier_for(std::int64_t bytes) {
  if (bytes >= 1024) return copy_long_steps;
  return bytes == 1   ? copy_steps<1>
         : bytes == 4 ? copy_steps<4>
         : bytes == 8 ? copy_steps<8>
                      : copy_steps<0>;
}

}  // namespace

Tree read_rows(ReplayArgument argument) {
  const Tree& tree = argument.tree;
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  TreeBuilder out;
  out.rebuild(tree.structure, argument.node, [&](std::size_t node) {
    if (nodes[node].kind == NodeKind::kLeaf) {
      out.leaf(Leaf(tree.leaves[nodes[node].first_leaf]));
      return true;
    }
    if (!is_list_of_numbers(tree, node)) return false;
    Array array = read_array({tree, node}, "a list in the rows");
    array.is_from_list = true;
    out.leaf(std::move(array));
    return true;
  });
  Tree rows = std::move(out).finish();
  return is_on_host(rows) ? rows : download(rows);
}

RowLayout::RowLayout(const Tree& rows, std::optional<std::int64_t> window)
    : window_(window), prototype_{rows.structure, std::vector<Leaf>(rows.leaves.size())} {
  bool has_arrays = false;
  for (std::size_t leaf = 0; leaf < rows.leaves.size(); ++leaf) {
    if (is_none(rows.leaves[leaf])) continue;
    const Array& array = array_at(rows, leaf);
    has_arrays |= !array.is_from_list;
    if (!array.is_from_list && array.kind != ArrayKind::kNumpy) kind_ = ArrayKind::kTensor;
  }
  if (!has_arrays) kind_ = ArrayKind::kTensor;
  if (window_) length_ = find_length(rows);
  for (std::size_t leaf = 0; leaf < rows.leaves.size(); ++leaf) {
    if (is_none(rows.leaves[leaf])) continue;
    const Array& array = array_at(rows, leaf);
    if (window_ && array.sizes[0] != 1 && array.sizes[0] != length_ &&
        array.sizes[0] - 1 != length_) {
      refuse_leaf(
          rows, leaf,
          fmt::format("dim 0 of an unroll of {0} steps must be {0}, one more, or 1", length_));
    }
    add_column(array, leaf);
  }
  if (row_bytes_ == 0) throw BatchError("the replay cannot add a tree that holds no array's data");
}

const Array& RowLayout::array_at(const Tree& tree, std::size_t leaf) const {
  const auto* array = std::get_if<Array>(&tree.leaves[leaf]);
  if (array != nullptr && array->rank() > row_dim() + (array->kind == ArrayKind::kBatchSize)) {
    return *array;
  }
  refuse_leaf(tree, leaf,
              window_ ? "it takes dense arrays with steps on dim 0 and rows on dim 1"
                      : "it takes dense arrays with rows on dim 0, even for one row");
}

// Without "valid", the longest leaves are taken to hold one more step if others are one shorter.
std::int64_t RowLayout::find_length(const Tree& rows) {
  const std::span<const TreeNode> nodes = rows.structure.nodes();
  std::set<std::int64_t> sizes;
  for (const Leaf& leaf : rows.leaves) {
    if (!is_none(leaf)) sizes.insert(shape_of(leaf)[0]);
  }
  std::int64_t length = sizes.empty() ? 0 : *sizes.rbegin();
  if (length > *window_ && sizes.contains(length - 1)) --length;
  for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end) {
    if (nodes[child].kind != NodeKind::kLeaf || nodes[child].key != string_literal("valid"))
      continue;
    valid_leaf_ = nodes[child].first_leaf;
    const Array& valid = array_at(rows, *valid_leaf_);
    if (element_count(ShapeView(valid.sizes).subspan(2)) != 1) {
      refuse_leaf(rows, *valid_leaf_, "it must have one flag for each step of each row");
    }
    length = valid.sizes[0];
  }
  if (length < *window_) {
    throw BatchError(
        fmt::format("the unroll has {} steps, but the replay's window is {}", length, *window_));
  }
  return length;
}

void RowLayout::add_column(const Array& array, std::size_t leaf) {
  DType dtype = array.dtype;
  if (array.is_from_list && array.holds<double>()) dtype = DType::of(ElementType::kFloat32);
  Shape sizes = array.sizes;
  sizes[row_dim()] = 1;
  const auto bytes = static_cast<std::int64_t>(checked_nbytes(sizes, dtype.itemsize));
  if (bytes > kMaxRowBytes - row_bytes_) throw BatchError("one row is too large for any memory");
  sizes[row_dim()] = 0;
  prototype_.leaves[leaf] = Array::empty(array.is_from_list ? kind_ : array.kind, dtype, sizes);

  const std::int64_t steps = window_ ? sizes[0] : 1;
  Column column{leaf, row_bytes_, bytes / steps, 1, 0};
  if (window_ && steps >= length_) {
    column.item_steps = *window_ + (steps - length_);
    column.start_stride = column.step_bytes;
  }
  row_bytes_ += bytes;
  item_bytes_ += column.item_steps * column.step_bytes;
  columns_.push_back(column);
}

std::int64_t RowLayout::match(Tree& rows) const {
  const Structure& structure = prototype_.structure;
  if (!(rows.structure == structure)) {
    if (!structure.matches(rows.structure)) {
      throw BatchError("the tree does not match those in the replay: " +
                       structure.difference(rows.structure));
    }
    Tree sorted{structure, std::vector<Leaf>(rows.leaves.size())};
    for (std::size_t i = 0; i < rows.leaves.size(); ++i) {
      sorted.leaves[structure.sorted_leaves()[i]] =
          std::move(rows.leaves[rows.structure.sorted_leaves()[i]]);
    }
    rows = std::move(sorted);
  }
  const std::size_t first = columns_.front().leaf;
  const std::int64_t count = array_at(rows, first).sizes[row_dim()];
  for (std::size_t leaf = 0; leaf < rows.leaves.size(); ++leaf) {
    const auto* stored = std::get_if<Array>(&prototype_.leaves[leaf]);
    if (stored == nullptr) {
      if (!is_none(rows.leaves[leaf])) refuse_leaf(rows, leaf, "its rows have None there");
      continue;
    }
    const Array& array = array_at(rows, leaf);
    if (array.sizes[row_dim()] != count) {
      refuse_leaf(rows, leaf,
                  fmt::format("{} has {} rows on dim {}", quote_path(structure.leaf_path(first)),
                              count, row_dim()));
    }
    Shape sizes = stored->sizes;
    sizes[row_dim()] = count;
    const ElementType type = stored->dtype.scalar;
    const bool may_cast = array.is_from_list && stored->dtype.numpy.empty() &&
                          (kind_of(type) == NumberKind::kFloat || survives_cast(array, type));
    if (ShapeView(array.sizes) != ShapeView(sizes) || (array.dtype != stored->dtype && !may_cast)) {
      refuse_leaf(rows, leaf,
                  fmt::format("to match its rows, that must be {} of shape {}",
                              stored->dtype.name(), describe(ShapeView(sizes))));
    }
    if (array.dtype != stored->dtype) rows.leaves[leaf] = cast(array, type);
  }
  return count;
}

void RowLayout::scatter(const Tree& rows, std::int64_t first, std::int64_t count, char* target,
                        CopyPlan& plan) const {
  for (const Column& column : columns_) {
    const Array source = std::get<Array>(rows.leaves[column.leaf]).narrow(row_dim(), first, count);
    Array stored = Array::over(source.kind, source.dtype, source.sizes, target + column.offset);
    stored.strides[0] = column.step_bytes;
    stored.strides[row_dim()] = row_bytes_;
    plan.add(stored, source);
  }
}

Tree RowLayout::allocate(std::int64_t count, AllocateArray allocate) const {
  Tree tree{prototype_.structure, std::vector<Leaf>(prototype_.leaves.size())};
  for (const Column& column : columns_) {
    const auto& stored = std::get<Array>(prototype_.leaves[column.leaf]);
    Shape sizes = stored.sizes;
    sizes[0] = column.item_steps;
    sizes[row_dim()] = count;
    tree.leaves[column.leaf] = allocate(stored.kind, stored.dtype, sizes);
  }
  return tree;
}

void RowLayout::gather(std::span<const Item> items, const Tree& target) const {
  const std::int64_t count = std::ssize(items);
  const std::int64_t parts = copy_threads_for(count * item_bytes_);
  copy_on_threads(parts, [&](std::int64_t part) {
    const std::int64_t first = count * part / parts;
    const auto own = items.subspan(first, count * (part + 1) / parts - first);
    for (const Column& column : columns_) {
      const std::int64_t bytes = column.step_bytes;
      char* const data = std::get<Array>(target.leaves[column.leaf]).data;
      for (std::int64_t step = 0; bytes > 0 && step < column.item_steps; ++step) {
        copier_for(bytes)(own, column.offset + step * bytes, column.start_stride, bytes,
                          data + (step * count + first) * bytes);
      }
    }
  });
}

}  // namespace oxcart
