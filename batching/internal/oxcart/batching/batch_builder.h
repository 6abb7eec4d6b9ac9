#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "oxcart/batching/buffer_pool.h"
#include "oxcart/batching/collation.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/measures.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

class Column;

/// How long the items that are appended stay alive and unchanged.
enum class ItemLife : std::uint8_t { kUntilPlanRuns, kUntilFinish };

/// One batch, preallocated in the image of its first item and filled row by row. All items must
/// have been accepted by `count_rows` and `measure`.
class BatchBuilder {
 public:
  /// `first` is only looked at. `rules` has an entry for each of its leaves.
  BatchBuilder(const Tree& first, Join join, std::span<const LeafRule> rules, std::int64_t capacity,
               BufferPool& pool, ItemLife items = ItemLife::kUntilPlanRuns);
  BatchBuilder(const BatchBuilder&) = delete;
  BatchBuilder& operator=(const BatchBuilder&) = delete;
  ~BatchBuilder();

  Join join() const { return join_; }
  std::int64_t rows() const { return rows_; }
  std::int64_t room() const { return capacity_ - rows_; }

  /// Throws `BatchError` unless `item` fits.
  void check(const Tree& item) const;
  /// Takes `count` rows of an item that fits, from its row `offset` on.
  void append(const Tree& item, std::int64_t offset, std::int64_t count, CopyPlan& plan);
  /// Repeats the last row until the batch is full. Earlier plans must have run.
  void fill(CopyPlan& plan);
  /// All plans must have run. Call it once.
  Tree finish();
  /// After `finish`.
  Positions positions() const;

 private:
  template <typename Visit>
  void pair_leaves(const Tree& item, const Visit& visit) const;

  Structure structure_;
  Join join_;
  std::int64_t capacity_;
  std::int64_t rows_ = 0;
  std::int64_t items_ = 0;
  std::vector<std::unique_ptr<Column>> columns_;
};

}  // namespace oxcart
