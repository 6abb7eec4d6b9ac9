#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "collate/column.h"
#include "oxcart/batching/exact_cast.h"
#include "oxcart/tree/detail/elements.h"
#include "ragged/padded_node.h"
#include "ragged/slots.h"

namespace oxcart {
namespace {

// The padded size is not known ahead, so the rows are kept and padded at the end.
class PaddedColumn final : public Column {
 public:
  PaddedColumn(const Array& first, const Pad& pad, std::int64_t dim, const ColumnOptions& options)
      : pad_(pad),
        stacks_(options.join.mode == JoinMode::kStack),
        borrows_(options.items == ItemLife::kUntilFinish),
        dim_(dim),
        pool_(options.pool),
        device_(pool_.device_for(first.device)),
        dtype_(first.dtype),
        has_only_lists_(first.is_from_list),
        item_sizes_(first.sizes),
        row_rank_(first.rank() - (stacks_ ? 0 : 1)),
        dims_(pad.dims_for(row_rank_)) {}

  bool fits(const Leaf& leaf) const override {
    const Array* array = std::get_if<Array>(&leaf);
    if (array == nullptr || array->kind == ArrayKind::kBatchSize ||
        array->sizes.size() != item_sizes_.size()) {
      return false;
    }
    Shape sizes = row_part(array->sizes);
    const Shape expected = row_part(item_sizes_);
    for (const std::int64_t dim : dims_) sizes[dim] = expected[dim];
    return sizes == expected && fits_dtype(*array);
  }

  std::string expected() const override {
    return fmt::format("{}, with rows padded on dims {} only",
                       describe(Array::over(ArrayKind::kTensor, dtype_, item_sizes_, nullptr)),
                       describe(dims_));
  }

  void append(const Leaf& leaf, Rows rows, CopyPlan& plan) override {
    const auto& whole = std::get<Array>(leaf);
    if (has_only_lists_) dtype_ = dtype_with(whole);
    has_only_lists_ = has_only_lists_ && whole.is_from_list;
    Array piece = stacks_ ? whole : whole.narrow(dim_, rows.source, rows.count);
    if (!borrows_) {
      Array copy = Array::empty(piece.kind, piece.dtype, piece.sizes, device_);
      plan.add(copy, piece);
      piece = std::move(copy);
    }
    for (std::int64_t row = 0; row < rows.count; ++row) {
      rows_.push_back(stacks_ ? piece : piece.select(dim_, row));
      rows_.back().buffer = piece.buffer;
    }
    real_rows_ = rows_.size();
  }

  void fill(std::int64_t /*rows*/, std::int64_t count, CopyPlan& /*plan*/) override {
    rows_.insert(rows_.end(), count, Array(rows_.back()));
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override {
    for (Array& row : rows_) {
      if (row.dtype == dtype_) continue;
      pool_.use_on_current_stream({&row, 1});
      row = cast(row.device.is_cpu() ? row : row.to(kCpu), dtype_.scalar);
    }
    const RaggedLayout layout = fit_rows();
    Array data = pool_.allocate(ArrayKind::kTensor, dtype_, layout.shape, device_);
    Array mask = pool_.allocate(ArrayKind::kTensor, DType::of(ElementType::kBool),
                                layout.mask_shape(layout.form.mask_rank()), device_);
    const Pattern pattern = pattern_of(pad_.value, dtype_);
    const Slots slots(data, layout.form);
    CopyPlan plan;
    for (std::int64_t row = 0; row < layout.rows(); ++row)
      slots.put(row, rows_[row], pattern, plan);
    plan_mask(mask, layout, plan);
    plan.run();
    pool_.use_on_current_stream(rows_);  // Other threads' streams may have made them.
    count_positions(layout);
    add_padded_node(out, std::move(data), std::move(mask), layout);
  }

  Positions positions() const override { return positions_; }

 private:
  // Lists take the dtype of an array beside them, or else a common one. Empty lists have no say.
  DType dtype_with(const Array& array) const {
    if (!has_only_lists_ || (array.is_from_list && array.nbytes() == 0)) return dtype_;
    if (!array.is_from_list || std::ranges::none_of(rows_, &Array::nbytes)) return array.dtype;
    return DType::of(common_type(dtype_.scalar, array.dtype.scalar));
  }

  bool fits_dtype(const Array& array) const {
    if (array.dtype == dtype_) return true;
    const DType dtype = dtype_with(array);
    const auto survives = [&dtype](const Array& list) { return survives_cast(list, dtype.scalar); };
    return dtype.numpy.empty() && (array.is_from_list ? survives(array) : array.dtype == dtype) &&
           (dtype == dtype_ || std::ranges::all_of(rows_, survives));
  }

  Shape row_part(Shape sizes) const {
    if (!stacks_) sizes.erase(sizes.begin() + dim_);
    return sizes;
  }

  RaggedLayout fit_rows() const {
    std::vector<ShapeView> shapes;
    shapes.reserve(rows_.size());
    for (const Array& row : rows_) shapes.emplace_back(row.sizes);
    const Shape example = row_part(item_sizes_);
    if (rows_.empty()) shapes.emplace_back(example);  // Calls of no rows still have a shape.
    RaggedLayout layout = RaggedLayout::fitting(shapes, row_rank_, pad_, dim_);
    layout.shape[dim_] = std::ssize(rows_);
    layout.sizes.resize(rows_.size() * dims_.size());
    return layout;
  }

  void count_positions(const RaggedLayout& layout) {
    const ShapeView sizes = layout.sizes;
    for (std::size_t row = 0; row < real_rows_; ++row) {
      positions_.real += element_count(sizes.subspan(row * dims_.size(), dims_.size()));
    }
    positions_.all = rows_.size();
    for (const std::int64_t dim : dims_) positions_.all *= layout.shape[layout.form.data_dim(dim)];
  }

  const Pad& pad_;
  bool stacks_;
  bool borrows_;
  std::int64_t dim_;
  BufferPool& pool_;
  ArrayDevice device_;
  DType dtype_;
  bool has_only_lists_;
  Shape item_sizes_;
  std::int64_t row_rank_;
  Shape dims_;
  std::vector<Array> rows_;
  std::size_t real_rows_ = 0;
  Positions positions_;
};

}  // namespace

std::unique_ptr<Column> make_padded_column(const Array& first, const Pad& pad, std::int64_t dim,
                                           const ColumnOptions& options) {
  return std::make_unique<PaddedColumn>(first, pad, dim, options);
}

}  // namespace oxcart
