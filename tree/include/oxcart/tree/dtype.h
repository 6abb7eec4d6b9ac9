#pragma once

#include <bit>
#include <complex>
#include <concepts>
#include <cstdint>
#include <optional>
#include <string>

namespace oxcart {

/// The values are part of the wire format, and equal those of `c10::ScalarType`. Types that are
/// only ever moved, such as bits8, have a value but no name here.
enum class ElementType : std::uint8_t {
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

NumberKind kind_of(ElementType type);
/// A bool is not one.
inline bool is_integer(NumberKind kind) {
  return kind == NumberKind::kUnsigned || kind == NumberKind::kSigned;
}

/// The `ElementType` of a C++ number.
template <typename T>
consteval ElementType element_type_of() {
  using enum ElementType;
  if constexpr (std::same_as<T, bool>) {
    return kBool;
  } else if constexpr (std::integral<T> && sizeof(T) <= sizeof(std::int64_t)) {
    constexpr ElementType kByWidth[][2] = {
        {kUInt8, kInt8}, {kUInt16, kInt16}, {kUInt32, kInt32}, {kUInt64, kInt64}};
    return kByWidth[std::countr_zero(sizeof(T))][std::signed_integral<T>];
  } else if constexpr (std::same_as<T, float>) {
    return kFloat32;
  } else if constexpr (std::same_as<T, double>) {
    return kFloat64;
  } else if constexpr (std::same_as<T, std::complex<float>>) {
    return kComplex64;
  } else {
    static_assert(std::same_as<T, std::complex<double>>,
                  "an array's elements are bools, integers, floats, doubles or complex numbers");
    return kComplex128;
  }
}

/// An element type. Moving and batching need only its width, so every type works alike.
struct DType {
  /// `scalar` is the type of a dense array.
  static DType of(ElementType scalar);
  /// Nothing, unless `code` is the value of a dense array's `ElementType`.
  static std::optional<DType> of_code(std::uint8_t code);

  bool operator==(const DType&) const = default;
  /// As torch and NumPy write it, such as "float32".
  std::string name() const;

  ElementType scalar = ElementType::kUndefined;
  std::int64_t itemsize = 0;
  /// For a NumPy type that torch lacks, such as a string or a record: its `.npy` description.
  std::string numpy;
};

}  // namespace oxcart
