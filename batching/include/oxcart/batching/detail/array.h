#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string>

namespace oxcart {

using Shape = c10::SmallVector<std::int64_t, 5>;

inline constexpr std::size_t kMaxRank = 64;

/// An element type. Moving and batching need only its width, so every type works alike.
struct DType {
  static DType of(c10::ScalarType scalar) {
    return {scalar, static_cast<std::int64_t>(c10::elementSize(scalar)), {}};
  }

  bool operator==(const DType&) const = default;
  std::string name() const;

  c10::ScalarType scalar = c10::ScalarType::Undefined;
  std::int64_t itemsize = 0;
  /// For a NumPy type that torch lacks, such as a string or a record: its `.npy` description.
  std::string numpy;
};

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
  /// Shares the tensor's memory, unless it has a conjugate or negative bit, or is on another kind
  /// of device.
  static Array of(const at::TensorBase& tensor);
  /// A contiguous array at `data`, which `storage` owns unless it is null.
  static Array over(ArrayKind kind, DType dtype, c10::IntArrayRef sizes, const char* data,
                    c10::Storage storage = {});
  /// A contiguous array at the start of `storage`, on its device.
  static Array in(ArrayKind kind, DType dtype, c10::IntArrayRef sizes, c10::Storage storage);
  static Array empty(ArrayKind kind, DType dtype, c10::IntArrayRef sizes,
                     c10::Device device = c10::kCPU);

  std::int64_t rank() const { return static_cast<std::int64_t>(sizes.size()); }
  std::size_t nbytes() const;
  bool is_contiguous() const;

  // These two views do not keep the memory alive.
  Array narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  Array select(std::int64_t dim, std::int64_t index) const;

  /// A contiguous copy.
  Array clone() const;
  /// A contiguous copy on `target`. It waits for the transfer.
  Array to(c10::Device target) const;
  /// The memory of a contiguous array, as a uint8 tensor.
  at::TensorBase bytes() const;
  /// Shares the memory if this array owns it and is contiguous, and copies otherwise.
  at::TensorBase tensor() const;

  ArrayKind kind = ArrayKind::kTensor;
  DType dtype;
  Shape sizes;
  Shape strides;  ///< In bytes. They may be zero or negative.
  char* data = nullptr;
  c10::Device device{c10::kCPU};
  c10::Storage storage;              ///< Null for a view of memory that something else keeps alive.
  const void* numpy_base = nullptr;  ///< Of a NumPy view: equal for views of one array.
  bool is_from_list = false;  ///< Then nobody chose its dtype, and a padded batch may cast it.
};

/// The bytes of a contiguous array. Throws `EncodeError` if the sizes overflow.
std::size_t checked_nbytes(c10::IntArrayRef sizes, std::int64_t itemsize);

/// Storage for memory that `release(context)` gives back. A tensor on it can still be resized.
c10::Storage adopt_storage(void* data, std::size_t nbytes, void* context, void (*release)(void*));

/// Like "(2, 3)".
std::string describe(c10::IntArrayRef sizes);

}  // namespace oxcart
