#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>

#include "oxcart/tree/dtype.h"

namespace oxcart {

/// One bool, integer, float or complex number, held exactly.
class Number {
 public:
  Number() = default;
  template <typename T>
    requires std::is_arithmetic_v<T>
  Number(T number)
      : real_(number),
        kind_(std::same_as<T, bool>    ? NumberKind::kBool
              : std::floating_point<T> ? NumberKind::kFloat
              : std::is_signed_v<T>    ? NumberKind::kSigned
                                       : NumberKind::kUnsigned) {}
  /// From an enumerator, or a class that stands for a float, such as `c10::Half`.
  template <std::convertible_to<float> T>
    requires(!std::is_arithmetic_v<T>)
  Number(T number)
      : Number(static_cast<std::conditional_t<std::is_enum_v<T>, long, float>>(number)) {}
  /// From a `std::complex` or a `c10::complex`.
  template <typename Complex>
    requires requires(const Complex& number) {
      typename Complex::value_type;
      number.imag();
    }
  Number(const Complex& number)
      : real_(number.real()), imag_(number.imag()), kind_(NumberKind::kComplex) {}
  /// From a `c10::Scalar`.
  template <typename TorchScalar>
    requires requires(const TorchScalar& number) { number.toComplexDouble(); }
  Number(const TorchScalar& number)
      : Number(number.isBoolean()         ? Number(number.toBool())
               : number.isComplex()       ? Number(number.toComplexDouble())
               : number.isFloatingPoint() ? Number(number.toDouble())
               : number.toDouble() < 0    ? Number(number.toLong())
                                          : Number(number.toUInt64())) {}

  /// Compares values, whatever their kinds.
  bool operator==(const Number& other) const {
    return real_ == other.real_ && imag_ == other.imag_;
  }

  NumberKind kind() const { return kind_; }
  long double real() const { return real_; }
  double imag() const { return imag_; }
  /// For messages.
  std::string str() const;

 private:
  static_assert(std::numeric_limits<long double>::digits >= 64, "it must hold any 64-bit integer");

  long double real_ = 0;
  double imag_ = 0;
  NumberKind kind_ = NumberKind::kSigned;
};

}  // namespace oxcart
