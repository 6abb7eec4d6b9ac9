#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <vector>

#include "oxcart/tree/buffer.h"
#include "oxcart/tree/device.h"
#include "oxcart/tree/dtype.h"
#include "oxcart/tree/shape.h"

namespace oxcart {

/// What an array turns back into. The values are part of the wire format.
enum class ArrayKind : std::uint8_t {
  kTensor,
  kNumpy,
  kNumpyScalar,
  /// The batch size of a container such as a TensorDict, as an empty array with one more dim. It
  /// follows the container's leaves through stacking and splitting.
  kBatchSize,
};

/// A dense array, on the CPU or on CUDA. Copies of an `Array` share its memory.
struct Array {
  /// A copy of `values`, in row-major order. Throws `std::invalid_argument` unless they fill
  /// `sizes` exactly.
  template <std::ranges::sized_range Values>
  static Array of(const Values& values, ShapeView sizes) {
    using T = std::ranges::range_value_t<Values>;
    Array array = to_hold(std::ranges::size(values), element_type_of<T>(), sizes);
    std::ranges::copy(values, reinterpret_cast<T*>(array.data));
    return array;
  }
  template <typename T>
  static Array of(std::initializer_list<T> values, ShapeView sizes) {
    return of(std::span(values), sizes);
  }
  /// Likewise, with one dim.
  template <std::ranges::sized_range Values>
  static Array of(const Values& values) {
    return of(values, {static_cast<std::int64_t>(std::ranges::size(values))});
  }
  template <typename T>
  static Array of(std::initializer_list<T> values) {
    return of(std::span(values));
  }
  template <typename T>
  static Array zeros(ShapeView sizes) {
    return zeros(sizes, element_type_of<T>());
  }
  static Array zeros(ShapeView sizes, ElementType type);

  /// Whether the elements are of the type `T`.
  template <typename T>
  bool holds() const {
    return dtype.scalar == element_type_of<T>();
  }
  /// The elements in row-major order, for as long as the array lives. Throws
  /// `std::invalid_argument` unless it holds `T`, is on the CPU and is contiguous.
  template <typename T>
  std::span<T> elements() & {
    return {reinterpret_cast<T*>(data), checked_count(element_type_of<T>())};
  }
  template <typename T>
  std::span<const T> elements() const& {
    return {reinterpret_cast<const T*>(data), checked_count(element_type_of<T>())};
  }
  template <typename T>
  void elements() const&& = delete;  // The span would dangle: name the array, or use `to_vector`.
  /// A copy of the elements, from any device and layout. Throws unless it holds `T`.
  template <typename T>
  std::vector<T> to_vector() const {
    const Array dense = dense_on_host();
    const std::span<const T> values = dense.elements<T>();
    return {values.begin(), values.end()};
  }

  // Of the rest, only what the reference lists is public.

  /// A contiguous array at `data`, which `buffer` owns unless it is null.
  static Array over(ArrayKind kind, DType dtype, ShapeView sizes, const char* data,
                    Buffer buffer = {});
  /// A contiguous array at the start of `buffer`, which is on `device`.
  static Array in(ArrayKind kind, DType dtype, ShapeView sizes, Buffer buffer,
                  ArrayDevice device = kCpu);
  static Array empty(ArrayKind kind, DType dtype, ShapeView sizes, ArrayDevice device = kCpu);

  std::int64_t rank() const { return static_cast<std::int64_t>(sizes.size()); }
  std::size_t nbytes() const;
  bool is_contiguous() const;

  // These two views do not keep the memory alive.
  Array narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  Array select(std::int64_t dim, std::int64_t index) const;

  /// A contiguous copy.
  Array clone() const;
  /// A contiguous copy on `target`. It waits for the transfer.
  Array to(ArrayDevice target) const;

  ArrayKind kind = ArrayKind::kTensor;
  DType dtype;
  Shape sizes;
  Shape strides;  ///< In bytes. They may be zero or negative.
  char* data = nullptr;
  ArrayDevice device;
  Buffer buffer;                     ///< Null for a view of memory that something else keeps alive.
  const void* numpy_base = nullptr;  ///< Of a NumPy view: equal for views of one array.
  bool is_from_list = false;  ///< Then nobody chose its dtype, and a padded batch may cast it.

 private:
  static Array to_hold(std::size_t count, ElementType type, ShapeView sizes);
  std::size_t checked_count(ElementType type) const;
  Array dense_on_host() const;
};

}  // namespace oxcart
