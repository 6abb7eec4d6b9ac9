#pragma once

#include <cstddef>
#include <cstdint>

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

/// A dense array, on the CPU or on CUDA. It is far cheaper to make than a tensor, and needs no
/// dispatcher.
struct Array {
  /// A contiguous array at `data`, which `buffer` owns unless it is null.
  static Array over(ArrayKind kind, DType dtype, ShapeView sizes, const char* data,
                    Buffer buffer = {});
  /// A contiguous array at the start of `buffer`, which is on `device`.
  static Array in(ArrayKind kind, DType dtype, ShapeView sizes, Buffer buffer,
                  Device device = kCpu);
  static Array empty(ArrayKind kind, DType dtype, ShapeView sizes, Device device = kCpu);

  std::int64_t rank() const { return static_cast<std::int64_t>(sizes.size()); }
  std::size_t nbytes() const;
  bool is_contiguous() const;

  // These two views do not keep the memory alive.
  Array narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  Array select(std::int64_t dim, std::int64_t index) const;

  /// A contiguous copy.
  Array clone() const;
  /// A contiguous copy on `target`. It waits for the transfer.
  Array to(Device target) const;

  ArrayKind kind = ArrayKind::kTensor;
  DType dtype;
  Shape sizes;
  Shape strides;  ///< In bytes. They may be zero or negative.
  char* data = nullptr;
  Device device;
  Buffer buffer;                     ///< Null for a view of memory that something else keeps alive.
  const void* numpy_base = nullptr;  ///< Of a NumPy view: equal for views of one array.
  bool is_from_list = false;  ///< Then nobody chose its dtype, and a padded batch may cast it.
};

}  // namespace oxcart
