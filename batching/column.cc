#include "column.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace oxcart {
namespace {

class DenseColumn final : public Column {
 public:
  DenseColumn(const Array& first, JoinMode mode, std::int64_t dim, std::int64_t capacity,
              BufferPool& pool)
      : stacks_(mode == JoinMode::kStack), dim_(dim), item_sizes_(first.sizes) {
    Shape sizes = first.sizes;
    if (stacks_) sizes.insert(sizes.begin() + dim, 0);
    sizes[dim] = capacity;
    c10::Storage storage = pool.allocate(checked_nbytes(sizes, first.dtype.itemsize));
    const auto* data = static_cast<const char*>(storage.data());
    batch_ = Array::over(first.kind == ArrayKind::kNumpyScalar ? ArrayKind::kNumpy : first.kind,
                         first.dtype, sizes, data, std::move(storage));
    item_strides_ = batch_.strides;
    if (stacks_) item_strides_.erase(item_strides_.begin() + dim);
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
    if (stacks_) {
      plan.add(batch_.data + rows.target * batch_.strides[dim_], item_strides_, item.data,
               item.strides, item.sizes, item.dtype.itemsize);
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
    out.leaf(rows == batch_.sizes[dim_] ? std::move(batch_) : batch_.narrow(dim_, 0, rows).clone());
  }

 private:
  bool stacks_;
  std::int64_t dim_;
  Shape item_sizes_;
  Shape item_strides_;
  Array batch_;
};

// A leaf that the batch has once: a plain value, or a batch size that lacks the joined dim.
class SharedColumn final : public Column {
 public:
  SharedColumn(const Leaf& first, bool must_match)
      : first_(clone(first)), must_match_(must_match) {}

  bool fits(const Leaf& leaf) const override {
    if (leaf.index() != first_.index()) return false;
    if (const Array* array = std::get_if<Array>(&leaf)) {
      return array->kind == ArrayKind::kBatchSize && array->sizes == std::get<Array>(first_).sizes;
    }
    return !must_match_ || identical(std::get<Value>(leaf), std::get<Value>(first_));
  }

  std::string expected() const override {
    if (!std::holds_alternative<Value>(first_)) return describe(first_);
    return describe(first_) + R"( (plain values may differ under values="each"))";
  }

  void append(const Leaf& /*leaf*/, Rows /*rows*/, CopyPlan& /*plan*/) override {}
  void finish(std::int64_t /*rows*/, TreeBuilder& out) override { out.leaf(std::move(first_)); }

 private:
  Leaf first_;
  bool must_match_;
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

// Like `torch.tensor`, it gives the widest of the numbers' types.
class NumberColumn final : public Column {
 public:
  bool fits(const Leaf& leaf) const override {
    const Value* value = std::get_if<Value>(&leaf);
    return value != nullptr && number_type(*value);
  }
  std::string expected() const override { return "a number of at most 64 bits"; }

  void append(const Leaf& leaf, Rows rows, CopyPlan& /*plan*/) override {
    const auto& value = std::get<Value>(leaf);
    if (value.index() > widest_.index()) widest_ = value;
    numbers_.insert(numbers_.end(), rows.count, value);
  }

  void fill(std::int64_t /*rows*/, std::int64_t count, CopyPlan& /*plan*/) override {
    numbers_.insert(numbers_.end(), count, Value(numbers_.back()));
  }

  void finish(std::int64_t rows, TreeBuilder& out) override {
    Array array = Array::empty(ArrayKind::kTensor,
                               DType::of(number_type(widest_).value_or(c10::kBool)), rows);
    switch (array.dtype.scalar) {
      case c10::kBool:
        write<bool>(array);
        break;
      case c10::kLong:
        write<std::int64_t>(array);
        break;
      case c10::kFloat:
        write<float>(array);
        break;
      case c10::kDouble:
        write<double>(array);
        break;
      case c10::kComplexFloat:
        write<std::complex<float>>(array);
        break;
      default:
        write<std::complex<double>>(array);
    }
    out.leaf(std::move(array));
  }

 private:
  template <typename T>
  void write(const Array& array) const {
    const auto convert = [](const auto& number) {
      if constexpr (std::is_constructible_v<T, decltype(number)>) return static_cast<T>(number);
      return T{};  // Not reached: `T` is the widest type present.
    };
    std::ranges::transform(numbers_, reinterpret_cast<T*>(array.data),
                           [&](const Value& number) { return std::visit(convert, number); });
  }

  std::vector<Value> numbers_;
  Value widest_;
};

}  // namespace

bool same_shape(const Shape& a, const Shape& b, std::optional<std::int64_t> free_dim) {
  if (a.size() != b.size()) return false;
  for (std::int64_t dim = 0; dim < std::ssize(a); ++dim) {
    if (a[dim] != b[dim] && dim != free_dim) return false;
  }
  return true;
}

std::unique_ptr<Column> Column::like(const Leaf& first, Join join, ValueMode mode,
                                     std::int64_t capacity, BufferPool& pool) {
  if (const std::optional<std::int64_t> dim = joined_dim(first, join)) {
    if (const auto* sparse = std::get_if<Composite>(&first)) {
      return make_sparse_column(*sparse, join.mode, *dim);
    }
    return std::make_unique<DenseColumn>(std::get<Array>(first), join.mode, *dim, capacity, pool);
  }
  if (const Value* value = std::get_if<Value>(&first)) {
    if (mode == ValueMode::kEach) return std::make_unique<EachColumn>();
    if (mode == ValueMode::kStack && number_type(*value)) return std::make_unique<NumberColumn>();
    if (mode == ValueMode::kStack && std::holds_alternative<BigInt>(*value)) {
      throw BatchError("only a number of at most 64 bits can be stacked");
    }
  }
  return std::make_unique<SharedColumn>(first, mode != ValueMode::kFirst);
}

}  // namespace oxcart
