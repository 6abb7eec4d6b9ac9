#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/buffer_pool.h"
#include "oxcart/batching/collation.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

struct ColumnOptions {
  Join join;
  std::int64_t capacity;
  BufferPool& pool;
  ItemLife items;
};

/// One leaf of a batch that is being built.
class Column {
 public:
  struct Rows {
    std::int64_t source;  ///< The first row in the item.
    std::int64_t target;  ///< The first row in the batch.
    std::int64_t count;
  };

  static std::unique_ptr<Column> like(const Leaf& first, const LeafRule& rule,
                                      const ColumnOptions& options);
  virtual ~Column() = default;

  virtual bool fits(const Leaf& leaf) const = 0;
  /// What would fit, for a message.
  virtual std::string expected() const = 0;
  virtual void append(const Leaf& leaf, Rows rows, CopyPlan& plan) = 0;
  /// Adds `count` copies of the last of the `rows` rows.
  virtual void fill(std::int64_t /*rows*/, std::int64_t /*count*/, CopyPlan& /*plan*/) {}
  /// Adds a leaf, an Each or a Padded.
  virtual void finish(std::int64_t rows, TreeBuilder& out) = 0;
  virtual Positions positions() const { return {}; }
};

/// Whether two shapes agree, but for `free_dim`.
bool same_shape(const Shape& a, const Shape& b, std::optional<std::int64_t> free_dim);

/// The dtype for numbers of both. It need not hold every integer exactly.
ElementType common_type(ElementType a, ElementType b);
/// A tensor of the common dtype of the numbers and `least`. Nothing unless all are numbers, which
/// it holds exactly.
std::optional<Array> array_of_numbers(std::span<const Leaf> leaves, ElementType least);

std::unique_ptr<Column> make_number_column();
std::unique_ptr<Column> make_sparse_column(const Composite& first, std::int64_t dim,
                                           const ColumnOptions& options);
std::unique_ptr<Column> make_padded_column(const Array& first, const Pad& pad, std::int64_t dim,
                                           const ColumnOptions& options);

}  // namespace oxcart
