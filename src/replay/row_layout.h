#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/base/function_ref.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/tree.h"
#include "replay/numbers.h"

namespace oxcart {

/// Makes a contiguous array on the host.
using AllocateArray = FunctionRef<Array(ArrayKind, const DType&, ShapeView)>;

/// The argument of `add`, on the host and with arrays for its lists of numbers.
Tree read_rows(ReplayArgument argument);

/// Where each leaf of a tree lies within one stored row, which for an unroll holds all its steps.
/// The columns are interleaved, so that an item costs one cache miss and not one for each leaf.
class RowLayout {
 public:
  /// Where an item is stored.
  struct Item {
    const char* row;
    std::int64_t step;
  };

  /// For trees like `rows`. Throws `BatchError` if a replay cannot hold them.
  RowLayout(const Tree& rows, std::optional<std::int64_t> window);

  /// Such a tree with no rows. It gives this layout again.
  const Tree& prototype() const { return prototype_; }
  /// A row's steps, and the items that start in it. With no window, both are 1.
  std::int64_t length() const { return length_; }
  std::int64_t items() const { return length_ - window_.value_or(1) + 1; }
  std::int64_t row_bytes() const { return row_bytes_; }
  std::int64_t item_bytes() const { return item_bytes_; }
  /// NumPy's kind if all columns have it, and otherwise a tensor's.
  ArrayKind kind() const { return kind_; }
  /// The leaf of an unroll that says which steps are valid.
  std::optional<std::size_t> valid_leaf() const { return valid_leaf_; }

  /// Gives `rows` the prototype's order of leaves, and returns its number of rows. Throws
  /// `BatchError` if it does not match.
  std::int64_t match(Tree& rows) const;
  /// Plans to store `count` of the matched `rows`, from `first` on, at `target`.
  void scatter(const Tree& rows, std::int64_t first, std::int64_t count, char* target,
               CopyPlan& plan) const;

  /// A tree for `gather` to fill with so many items.
  Tree allocate(std::int64_t count, AllocateArray allocate) const;
  void gather(std::span<const Item> items, const Tree& target) const;

 private:
  struct Column {
    std::size_t leaf;
    std::int64_t offset;  // Within a row.
    std::int64_t step_bytes;
    std::int64_t item_steps;
    std::int64_t start_stride;  // From one item's first step to the next one's.
  };

  std::int64_t row_dim() const { return window_ ? 1 : 0; }
  const Array& array_at(const Tree& tree, std::size_t leaf) const;
  std::int64_t find_length(const Tree& rows);
  void add_column(const Array& array, std::size_t leaf);

  std::optional<std::int64_t> window_;
  Tree prototype_;
  std::vector<Column> columns_;
  std::optional<std::size_t> valid_leaf_;
  ArrayKind kind_ = ArrayKind::kNumpy;
  std::int64_t length_ = 1;
  std::int64_t row_bytes_ = 0;
  std::int64_t item_bytes_ = 0;
};

}  // namespace oxcart
