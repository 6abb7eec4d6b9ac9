#include "collate/column.h"

#include <fmt/format.h>

#include <cstring>
#include <utility>
#include <vector>

#include "oxcart/batching/ragged_items.h"

namespace oxcart {
namespace {

class DenseColumn final : public Column {
 public:
  DenseColumn(const Array& first, std::int64_t dim, const ColumnOptions& options)
      : pool_(options.pool),
        stacks_(options.join.mode == JoinMode::kStack),
        dim_(dim),
        item_sizes_(first.sizes) {
    Shape sizes = first.sizes;
    if (stacks_) sizes.insert(sizes.begin() + dim, 0);
    sizes[dim] = options.capacity;
    batch_ = options.pool.allocate(
        first.kind == ArrayKind::kNumpyScalar ? ArrayKind::kNumpy : first.kind, first.dtype, sizes,
        options.pool.device_for(first.device));
    item_strides_ = batch_.strides;
    if (stacks_) item_strides_.erase(item_strides_.begin() + dim);
    if (stacks_ && dim == 0 && batch_.device.is_cpu() && first.nbytes() <= kMostBytesUnplanned) {
      unplanned_bytes_ = first.nbytes();
    }
  }

  bool fits(const Leaf& leaf) const override {
    const Array* array = std::get_if<Array>(&leaf);
    return array != nullptr && array->dtype == batch_.dtype &&
           (array->kind == ArrayKind::kBatchSize) == (batch_.kind == ArrayKind::kBatchSize) &&
           same_shape(array->sizes, item_sizes_, stacks_ ? std::nullopt : std::optional(dim_));
  }

  std::string expected() const override {
    const std::string item = describe(Array::over(batch_.kind, batch_.dtype, item_sizes_, nullptr));
    return stacks_ ? item : fmt::format("{}, or another size on dim {}", item, dim_);
  }

  void append(const Leaf& leaf, Rows rows, CopyPlan& plan) override {
    const auto& item = std::get<Array>(leaf);
    if (batch_.data == nullptr) return;  // It has no elements.
    if (unplanned_bytes_ > 0 && item.device.is_cpu() && item.is_contiguous()) {
      std::memcpy(batch_.data + rows.target * batch_.strides[0], item.data, unplanned_bytes_);
    } else if (stacks_) {
      plan.add({batch_.data + rows.target * batch_.strides[dim_], item_strides_, item.sizes,
                item.dtype.itemsize, batch_.device},
               item);
    } else {
      plan.add(batch_.narrow(dim_, rows.target, rows.count),
               item.narrow(dim_, rows.source, rows.count));
    }
  }

  void fill(std::int64_t rows, std::int64_t count, CopyPlan& plan) override {
    Array last = batch_.narrow(dim_, rows - 1, count);
    last.strides[dim_] = 0;
    plan.add(batch_.narrow(dim_, rows, count), last);
  }

  // A partial batch is copied, so that it neither pins nor exposes the rest of its buffer.
  void finish(std::int64_t rows, TreeBuilder& out) override {
    pool_.use_on_current_stream({&batch_, 1});
    out.leaf(rows == batch_.sizes[dim_] ? std::move(batch_) : batch_.narrow(dim_, 0, rows).clone());
  }

 private:
  // Planning the copy of a small row would take longer than making it.
  static constexpr std::size_t kMostBytesUnplanned = 4096;

  BufferPool& pool_;
  bool stacks_;
  std::int64_t dim_;
  Shape item_sizes_;
  Shape item_strides_;
  Array batch_;
  std::size_t unplanned_bytes_ = 0;
};

// A leaf that the batch has once: a plain value, or a batch size that lacks the joined dim.
class SharedColumn final : public Column {
 public:
  SharedColumn(const Leaf& first, bool has_choice)
      : first_(clone(first)), has_choice_(has_choice) {}

  bool fits(const Leaf& leaf) const override {
    if (leaf.index() != first_.index()) return false;
    if (const Array* array = std::get_if<Array>(&leaf)) {
      return array->kind == ArrayKind::kBatchSize && array->sizes == std::get<Array>(first_).sizes;
    }
    return identical(std::get<Value>(leaf), std::get<Value>(first_));
  }

  std::string expected() const override {
    if (!has_choice_ || !std::holds_alternative<Value>(first_)) return describe(first_);
    return describe(first_) + R"( (plain values may differ under values="each"))";
  }

  void append(const Leaf& /*leaf*/, Rows /*rows*/, CopyPlan& /*plan*/) override {}
  void finish(std::int64_t /*rows*/, TreeBuilder& out) override { out.leaf(std::move(first_)); }

 private:
  Leaf first_;
  bool has_choice_;
};

class EachColumn final : public Column {
 public:
  bool fits(const Leaf& leaf) const override { return std::holds_alternative<Value>(leaf); }
  std::string expected() const override { return "a plain value"; }

  void append(const Leaf& leaf, Rows /*rows*/, CopyPlan& /*plan*/) override {
    values_.push_back(std::get<Value>(leaf));
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override {
    out.open(NodeKind::kEach, values_.size());
    for (Value& value : values_) out.leaf(std::move(value));
  }

 private:
  std::vector<Value> values_;
};

}  // namespace

bool same_shape(const Shape& a, const Shape& b, std::optional<std::int64_t> free_dim) {
  if (a.size() != b.size()) return false;
  for (std::int64_t dim = 0; dim < std::ssize(a); ++dim) {
    if (a[dim] != b[dim] && dim != free_dim) return false;
  }
  return true;
}

std::unique_ptr<Column> Column::like(const Leaf& first, const LeafRule& rule,
                                     const ColumnOptions& options) {
  if (is_stacked_number(first, rule)) return make_number_column();
  if (const std::optional<std::int64_t> dim = joined_dim(first, options.join)) {
    if (ragged_dims(first, rule, options.join)) {
      return make_padded_column(std::get<Array>(first), *rule.pad, *dim, options);
    }
    if (const auto* sparse = std::get_if<Composite>(&first))
      return make_sparse_column(*sparse, *dim, options);
    return std::make_unique<DenseColumn>(std::get<Array>(first), *dim, options);
  }
  if (const Value* value = std::get_if<Value>(&first)) {
    if (rule.values == ValueMode::kEach) return std::make_unique<EachColumn>();
    if (rule.values == ValueMode::kStack && std::holds_alternative<BigInt>(*value)) {
      throw BatchError("only a number of at most 64 bits can be stacked");
    }
  }
  return std::make_unique<SharedColumn>(first, rule.values != ValueMode::kSame);
}

}  // namespace oxcart
