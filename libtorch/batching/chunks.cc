#include "oxcart/batching/chunks.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <utility>

#include "checks.h"
#include "oxcart/batching/array_to_fill.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/libtorch/bridge.h"
#include "split.h"

namespace oxcart {
namespace {

bool has_dim(const at::Tensor& tensor, std::int64_t dim) {
  return tensor.defined() && dim >= -tensor.dim() && dim < tensor.dim();
}

// Nothing if no input has the dim.
std::optional<std::int64_t> common_rows(at::TensorList inputs, std::int64_t dim) {
  std::optional<std::size_t> first;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!has_dim(inputs[i], dim)) continue;
    first = first.value_or(i);
    if (inputs[i].size(dim) == inputs[*first].size(dim)) continue;
    throw BatchError(c10::str("input ", i, " has ", inputs[i].size(dim), " rows on dim ", dim,
                              ", but input ", *first, " has ", inputs[*first].size(dim)));
  }
  return first ? std::optional(inputs[*first].size(dim)) : std::nullopt;
}

}  // namespace

void ChunkJoiner::add(const at::Tensor& output, std::int64_t input_rows) {
  if (output.layout() != c10::kStrided && !output.is_sparse() && !output.is_nested()) {
    return add(output.to_sparse(), input_rows);  // Only COO can be joined.
  }
  check(output);
  if (!kind_) {
    kind_ = output.options();
    shape_ = output.sizes().vec();
  }
  if (write_in_place(output, input_rows)) return;
  pieces_.push_back(output.to(options_.out_device.value_or(kind_->device()), output.scalar_type(),
                              /*non_blocking=*/false, /*copy=*/!output.requires_grad()));
}

void ChunkJoiner::check(const at::Tensor& output) const {
  if (output.is_nested()) throw BatchError("nested tensors cannot be joined");
  if (!has_dim(output, options_.dim)) {
    throw BatchError(c10::str("a tensor of shape ", describe(output.sizes()), " has no dim ",
                              options_.dim, " to be joined along"));
  }
  if (!kind_) return;
  std::vector<std::int64_t> shape = output.sizes().vec();
  const std::int64_t dim = c10::maybe_wrap_dim(options_.dim, output.dim());
  if (shape.size() == shape_.size()) shape[dim] = shape_[dim];
  if (shape != shape_ || output.dtype() != kind_->dtype() || output.layout() != kind_->layout()) {
    const auto summary = [](const at::TensorOptions& kind, c10::IntArrayRef sizes) {
      return c10::str(kind.layout() == c10::kStrided ? "" : "sparse ",
                      dtype_of(kind.dtype().toScalarType()).name(), " of shape ", describe(sizes));
    };
    throw BatchError("one chunk gave " + summary(*kind_, shape_) + ", and a later one " +
                     summary(output.options(), output.sizes()));
  }
}

bool ChunkJoiner::write_in_place(const at::Tensor& output, std::int64_t input_rows) {
  const std::int64_t count = output.size(options_.dim);
  if (!pieces_.empty() || count != input_rows || count > rows_ - written_ ||
      output.requires_grad() || output._fw_grad(0).defined() || output.layout() != c10::kStrided ||
      why_unsupported(output) != nullptr || !output.has_storage()) {
    return false;
  }
  if (!whole_.defined()) {
    std::vector<std::int64_t> shape = shape_;
    shape[c10::maybe_wrap_dim(options_.dim, output.dim())] = rows_;
    const c10::Device device = options_.out_device.value_or(kind_->device());
    whole_ = device.is_cpu() ? tensor_of(array_to_fill(dtype_of(output.scalar_type()), shape, kCpu))
                             : output.new_empty(shape, kind_->device(device));
  }
  const at::Tensor target = whole_.narrow(options_.dim, written_, count);
  if (target.device() == output.device()) {
    const Array source = array_of(output);
    CopyPlan plan;
    plan.add(array_of(target), source);
    plan.run();
  } else {
    target.copy_(output);
  }
  written_ += count;
  return true;
}

at::Tensor ChunkJoiner::finish() && {
  if (whole_.defined()) {
    if (pieces_.empty() && written_ == rows_) return std::move(whole_);
    pieces_.insert(pieces_.begin(), whole_.narrow(options_.dim, 0, written_));
  }
  return at::cat(pieces_, options_.dim);
}

std::vector<at::Tensor> chunked(const TensorFunction& function, at::TensorList inputs,
                                std::int64_t chunk_size, const ChunkOptions& options) {
  const std::int64_t rows = chunk_size > 0 ? common_rows(inputs, options.dim).value_or(0) : 0;
  if (rows == 0 || rows <= chunk_size) {
    std::vector<at::Tensor> outputs = function(inputs);
    for (at::Tensor& output : outputs) {
      if (output.defined() && options.out_device) output = output.to(*options.out_device);
    }
    return outputs;
  }

  std::vector<std::int64_t> sizes(rows / chunk_size, chunk_size);
  if (rows % chunk_size != 0) sizes.push_back(rows % chunk_size);
  std::vector<std::vector<at::Tensor>> slices;
  for (const at::Tensor& input : inputs) {
    slices.push_back(has_dim(input, options.dim)
                         ? split_in_tree(input, sizes, options.dim, &at::Tensor::split_with_sizes)
                         : std::vector<at::Tensor>());
  }
  std::vector<std::optional<ChunkJoiner>> joiners;
  std::vector<at::Tensor> chunk = inputs.vec();
  for (std::int64_t index = 0; index * chunk_size < rows; ++index) {
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      if (!slices[i].empty()) chunk[i] = slices[i][index];
    }
    const std::vector<at::Tensor> outputs = function(chunk);
    if (outputs.empty()) continue;
    if (joiners.empty()) {
      for (const at::Tensor& output : outputs) {
        joiners.push_back(output.defined() ? std::optional(ChunkJoiner(rows, options))
                                           : std::nullopt);
      }
    }
    if (!std::ranges::equal(outputs, joiners, {}, &at::Tensor::defined,
                            &std::optional<ChunkJoiner>::has_value)) {
      throw BatchError(c10::str("chunk ", index, " gave other outputs than the chunks before it"));
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (joiners[i]) joiners[i]->add(outputs[i], std::min(chunk_size, rows - index * chunk_size));
    }
  }
  std::vector<at::Tensor> joined;
  joined.reserve(joiners.size());
  for (auto& joiner : joiners)
    joined.push_back(joiner ? std::move(*joiner).finish() : at::Tensor());
  return joined;
}

}  // namespace oxcart
