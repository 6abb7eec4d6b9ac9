#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>

#include <vector>

#include "collate/column.h"
#include "oxcart/tree/torch_bridge.h"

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
    const at::Tensor item = tensor_of(std::get<Composite>(leaf)).to(torch_device(device_));
    pieces_.push_back(stacks_ ? item.unsqueeze(dim_).clone()
                              : item.narrow_copy(dim_, rows.source, rows.count));
  }

  void fill(std::int64_t rows, std::int64_t count, CopyPlan& /*plan*/) override {
    pieces_ = {at::cat(pieces_, dim_)};
    pieces_.insert(pieces_.end(), count, pieces_.front().narrow_copy(dim_, rows - 1, 1));
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override {
    out.leaf(composite_of(at::cat(pieces_, dim_)));
    if (device_.is_cpu()) return;
    for (const at::Tensor& piece : pieces_) {  // Other threads' streams may have made them.
      pool_.use_on_current_stream(composite_of(piece).parts);
    }
  }

 private:
  bool stacks_;
  std::int64_t dim_;
  BufferPool& pool_;
  Device device_;
  Shape sizes_;
  DType dtype_;
  std::int64_t values_rank_;
  std::string expected_;
  std::vector<at::Tensor> pieces_;
};

}  // namespace

std::unique_ptr<Column> make_sparse_column(const Composite& first, std::int64_t dim,
                                           const ColumnOptions& options) {
  return std::make_unique<SparseColumn>(first, dim, options);
}

}  // namespace oxcart
