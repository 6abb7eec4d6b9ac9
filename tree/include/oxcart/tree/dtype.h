#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace oxcart {

/// The values are part of the wire format, and equal those of `c10::ScalarType`. Types that are
/// only ever moved, such as the 8-bit floats, have a value but no name here.
enum class ScalarType : std::uint8_t {
  kUInt8 = 0,
  kInt8 = 1,
  kInt16 = 2,
  kInt32 = 3,
  kInt64 = 4,
  kFloat16 = 5,
  kFloat32 = 6,
  kFloat64 = 7,
  kComplex32 = 8,
  kComplex64 = 9,
  kComplex128 = 10,
  kBool = 11,
  kBFloat16 = 15,
  kUInt16 = 27,
  kUInt32 = 28,
  kUInt64 = 29,
  kUndefined = 255,
};

/// An element type. Moving and batching need only its width, so every type works alike.
struct DType {
  /// `scalar` is the type of a dense array.
  static DType of(ScalarType scalar);
  /// Nothing, unless `code` is the value of a dense array's `ScalarType`.
  static std::optional<DType> of_code(std::uint8_t code);

  bool operator==(const DType&) const = default;
  /// As torch and NumPy write it, such as "float32".
  std::string name() const;

  ScalarType scalar = ScalarType::kUndefined;
  std::int64_t itemsize = 0;
  /// For a NumPy type that torch lacks, such as a string or a record: its `.npy` description.
  std::string numpy;
};

}  // namespace oxcart
