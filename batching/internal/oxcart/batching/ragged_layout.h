#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "oxcart/batching/raggedness.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/strided_copy.h"

namespace oxcart {

/// How a row of items lies in one array, without padding.
enum class Packing : std::uint8_t {
  kFlat,    ///< Each item's elements, one item after another.
  kJoined,  ///< Joined along their one ragged dim.
};

/// Where items lie in a flat packing, as a nested tensor holds it. All are int64, and count
/// elements.
struct FlatViews {
  Array shapes;   ///< `[B, item rank]`
  Array strides;  ///< `[B, item rank]`
  Array offsets;  ///< `[B]`
};

/// Padded data's shape and the sizes of its items: all that its copy plans depend on.
struct RaggedLayout {
  /// For items of these shapes, which have one rank. Throws `BatchError`, naming the item.
  static RaggedLayout fitting(std::span<const ShapeView> items, std::int64_t rank, const Pad& pad,
                              std::int64_t batch_dim);
  /// For data that is padded already. `sizes` is `[B]` or `[B, dims]`, of any integer type. It
  /// waits for a GPU that holds them. Throws `BatchError`, naming the item.
  static RaggedLayout of(ShapeView shape, const Array& sizes, const Raggedness& form);
  /// `form` for data of `rank`, with no negative dim. Throws `BatchError`.
  static Raggedness resolve(const Raggedness& form, std::int64_t rank);

  std::int64_t rows() const { return shape[form.batch_dim]; }
  /// That of a padded item.
  Shape slot_shape() const;
  /// Turns a slot's shape into the item's.
  void narrow_to_item(Shape& slot, std::int64_t row) const {
    const std::size_t count = form.dims.size();
    for (std::size_t i = 0; i < count; ++i) slot[form.dims[i]] = sizes[row * count + i];
  }
  Shape mask_shape(std::int64_t rank) const { return {shape.begin(), shape.begin() + rank}; }
  Shape packed_shape(Packing packing) const;
  /// `sizes`, as int64 `[B, dims]`.
  Array sizes_array() const;
  FlatViews flat_views() const;

  Shape shape;
  Raggedness form;
  std::vector<std::int64_t> sizes;  ///< For each row, along each ragged dim.
};

/// Throws `BatchError` unless `dtype` holds `value`, up to a float's rounding.
Pattern pattern_of(const Number& value, const DType& dtype);

}  // namespace oxcart
