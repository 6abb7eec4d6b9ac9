#pragma once

#include <utility>

#include "oxcart/batching/raggedness.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/converter.h"

namespace oxcart {

/// Python's `Padded`, with no libtorch.
struct PaddedArray {
  /// The same raggedness on other data, such as a model's output for `data`.
  PaddedArray like(Array other) const { return {std::move(other), mask, sizes, form}; }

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
