#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "oxcart/libtorch/install_batching.h"
#include "oxcart/tree/errors.h"

namespace oxcart {

struct ChunkOptions {
  std::int64_t dim = 0;
  std::optional<c10::Device> out_device{};
};

/// Joins one output of the chunks of an input of `rows` rows. While the chunks give a row for each
/// row and need no gradients, each is written straight into the result.
class ChunkJoiner {
 public:
  ChunkJoiner(std::int64_t rows, ChunkOptions options) : rows_(rows), options_(options) {}

  /// `output` may be overwritten afterwards, unless it needs gradients. Throws `BatchError`.
  void add(const at::Tensor& output, std::int64_t input_rows);
  /// Needs one `add` at least.
  at::Tensor finish() &&;

 private:
  void check(const at::Tensor& output) const;
  bool write_in_place(const at::Tensor& output, std::int64_t input_rows);

  std::int64_t rows_;
  ChunkOptions options_;
  // Of the first output.
  std::optional<at::TensorOptions> kind_;
  std::vector<std::int64_t> shape_;
  // The first rows are in `whole_`, and any others in `pieces_`.
  at::Tensor whole_;
  std::int64_t written_ = 0;
  std::vector<at::Tensor> pieces_;
};

using TensorFunction = std::function<std::vector<at::Tensor>(at::TensorList)>;

/// Runs `function` on slices of `chunk_size` rows of the inputs that have `options.dim`, and joins
/// its outputs. A chunk with no outputs is skipped, and an undefined output stays undefined. With
/// `chunk_size <= 0`, or no more rows than that, there is one call. Throws `BatchError`.
std::vector<at::Tensor> chunked(const TensorFunction& function, at::TensorList inputs,
                                std::int64_t chunk_size, const ChunkOptions& options = {});

}  // namespace oxcart
