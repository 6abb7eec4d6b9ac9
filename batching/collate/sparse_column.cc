#include <algorithm>
#include <vector>

#include "collate/column.h"
#include "ragged/sparse.h"

namespace oxcart {
namespace {

// The number of entries is not known ahead, so the pieces are kept and joined at the end.
class SparseColumn final : public Column {
 public:
  SparseColumn(const Composite& first, std::int64_t dim, const ColumnOptions& options)
      : stacks_(options.join.mode == JoinMode::kStack),
        dim_(dim),
        pool_(options.pool),
        device_(options.pool.device_for(first.parts.back().device)),
        sizes_(first.sizes),
        dtype_(first.parts.back().dtype),
        values_rank_(first.parts.back().rank()),
        expected_(describe(Leaf(first))) {}

  bool fits(const Leaf& leaf) const override {
    const auto* sparse = std::get_if<Composite>(&leaf);
    return sparse != nullptr && sparse->parts.back().dtype == dtype_ &&
           sparse->parts.back().rank() == values_rank_ &&
           same_shape(sparse->sizes, sizes_, stacks_ ? std::nullopt : std::optional(dim_));
  }

  std::string expected() const override { return expected_; }

  void append(const Leaf& leaf, Rows rows, CopyPlan& /*plan*/) override {
    const auto& item = std::get<Composite>(leaf);
    if (stacks_) {
      Composite& piece = pieces_.emplace_back(item);
      piece.parts = {item.parts[0].to(kCpu), item.parts[1].to(device_)};
    } else {
      pieces_.push_back(narrow_coo(item, dim_, rows.source, rows.count, device_));
    }
  }

  void fill(std::int64_t /*rows*/, std::int64_t count, CopyPlan& /*plan*/) override {
    const auto has_rows = [this](const Composite& piece) { return rows_of(piece) > 0; };
    const Composite& last = *std::find_if(pieces_.rbegin(), pieces_.rend(), has_rows);
    const Composite row = stacks_ ? last : narrow_coo(last, dim_, rows_of(last) - 1, 1, device_);
    pieces_.insert(pieces_.end(), count, row);
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override {
    Shape sizes = sizes_;
    if (stacks_) sizes.insert(sizes.begin() + dim_, 0);
    Shape origin(sizes.size());
    std::vector<CooPiece> placed;
    for (const Composite& piece : pieces_) {
      pool_.use_on_current_stream(piece.parts);  // Other threads' streams may have made them.
      placed.push_back({&piece, origin});
      origin[dim_] += rows_of(piece);
    }
    sizes[dim_] = origin[dim_];
    out.leaf(join_coo(placed, sizes, stacks_ ? std::optional(dim_) : std::nullopt));
  }

 private:
  std::int64_t rows_of(const Composite& piece) const { return stacks_ ? 1 : piece.sizes[dim_]; }

  bool stacks_;
  std::int64_t dim_;
  BufferPool& pool_;
  ArrayDevice device_;
  Shape sizes_;
  DType dtype_;
  std::int64_t values_rank_;
  std::string expected_;
  std::vector<Composite> pieces_;
};

}  // namespace

std::unique_ptr<Column> make_sparse_column(const Composite& first, std::int64_t dim,
                                           const ColumnOptions& options) {
  return std::make_unique<SparseColumn>(first, dim, options);
}

}  // namespace oxcart
