#pragma once

#include <cstdint>
#include <vector>

#include "oxcart/batching/raggedness.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/converter.h"

namespace oxcart {

/// Python's `Padded`, with no libtorch. Input that does not fit together throws `BatchError`.
struct PaddedArray {
  /// Pads arrays of one rank and dtype. No items give float32, and size 0 on every dim.
  static PaddedArray of(const std::vector<Array>& items, const Pad& pad = {},
                        std::int64_t batch_dim = 0);

  /// The same raggedness on other data, such as a model's output for `data`.
  PaddedArray like(Array other) const;
  /// The items, as contiguous views of one new buffer.
  std::vector<Array> unpad() const;

  Array data;
  Array mask;   ///< True on real elements.
  Array sizes;  ///< int64 `[B, dims]`, on the CPU.
  Raggedness form;
};

namespace detail {

/// The data, mask and sizes must follow.
void open_padded(TreeBuilder& out, const Raggedness& form);
/// Refuses anything but a Padded, whose items are then its data, mask and sizes.
Raggedness read_padded_form(const Subtree& in);

template <>
struct Converter<PaddedArray> {
  static void write(TreeBuilder& out, const PaddedArray& padded);
  static PaddedArray read(const Subtree& in);
};
template <>
inline constexpr bool kIsPadded<PaddedArray> = true;

}  // namespace detail
}  // namespace oxcart
