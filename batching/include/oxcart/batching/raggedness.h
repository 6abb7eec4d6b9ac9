#pragma once

#include <cstdint>
#include <optional>

#include "oxcart/tree/array.h"
#include "oxcart/tree/number.h"

namespace oxcart {

/// Where the padding goes.
enum class Side : std::uint8_t { kRight, kLeft };

/// How items of different sizes are brought to one.
struct Pad {
  /// Throws `std::invalid_argument`.
  void validate() const;
  /// `dims` for items of `rank`, none of them negative. Throws `BatchError`.
  Shape dims_for(std::int64_t rank) const;
  /// What the `index`th ragged dim is padded to, for an item of `size` there. Nothing
  /// if that is more than `length`.
  std::optional<std::int64_t> padded_size(std::size_t index, std::int64_t size) const;
  /// The `index`th ragged dim's entry of `length`.
  std::optional<std::int64_t> length_of(std::size_t index) const;

  /// The dims of an item that may differ. Nothing means all.
  std::optional<Shape> dims = Shape{0};
  Number value = 0;
  Side side = Side::kRight;
  // Each of these two has one entry for all of `dims`, or one for each.
  Shape multiple_of{1};
  Shape length{};  ///< Empty, or a negative entry, fits the largest item.
};

/// How items lie in padded data.
struct Raggedness {
  /// Where the item dim `dim` is in the data.
  std::int64_t data_dim(std::int64_t dim) const { return dim + (dim >= batch_dim ? 1 : 0); }
  /// A mask covers the batch dim and the ragged ones.
  std::int64_t mask_rank() const;

  Shape dims{0};
  std::int64_t batch_dim = 0;
  Side side = Side::kRight;
};

}  // namespace oxcart
