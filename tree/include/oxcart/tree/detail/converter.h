#pragma once

#include <optional>

#include "oxcart/tree/detail/subtree.h"
#include "oxcart/tree/tree.h"

// How the layers above, and the libtorch adapter, add types to those that can travel. They only add
// specialisations, so each template means the same in a file with libtorch as in one without.

namespace oxcart::detail {

/// A specialisation has `static void write(TreeBuilder&, const T&)` and `static T read(const
/// Subtree&)`.
template <typename T>
struct Converter {};

template <typename T>
concept HasConverter =
    requires(TreeBuilder& out, const T& value) { Converter<T>::write(out, value); };

/// For a batched handler's parameter of such a type, numbers and lists become tensors first.
template <typename T>
inline constexpr bool kIsTensor = false;
template <typename T>
inline constexpr bool kIsTensor<std::optional<T>> = kIsTensor<T>;
/// A batched handler's parameter of such a type is padded.
template <typename T>
inline constexpr bool kIsPadded = false;

template <>
struct Converter<Array> {
  /// An `Array()` is None.
  static void write(TreeBuilder& out, const Array& array);
  static Array read(const Subtree& in) { return in.to_array(); }
};
template <>
inline constexpr bool kIsTensor<Array> = true;

}  // namespace oxcart::detail
