#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace oxcart {

/// The values are part of the wire format, and equal those of `c10::ScalarType`. Types that are
/// only ever moved, such as bits8, have a value but no name here.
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
  kFloat8E5M2 = 23,
  kFloat8E4M3Fn = 24,
  kFloat8E5M2Fnuz = 25,
  kFloat8E4M3Fnuz = 26,
  kUInt16 = 27,
  kUInt32 = 28,
  kUInt64 = 29,
  kFloat8E8M0Fnu = 44,
  kBComplex32 = 46,
  kFloat8E5M3Fnu = 47,
  kUndefined = 255,
};

/// In the order of promotion. `kNone` is for raw bits, packed types and NumPy's own types.
enum class NumberKind : std::uint8_t { kNone, kBool, kUnsigned, kSigned, kFloat, kComplex };

NumberKind kind_of(ScalarType type);
/// A bool is not one.
inline bool is_integer(NumberKind kind) {
  return kind == NumberKind::kUnsigned || kind == NumberKind::kSigned;
}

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
