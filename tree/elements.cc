#include "oxcart/tree/detail/elements.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <utility>

namespace oxcart {
namespace {

template <int ExponentBits, int MantissaBits, int Bias, SpecialCodes Special>
using Float8 = SmallFloat<std::uint8_t, ExponentBits, MantissaBits, Bias, Special>;

// float8_e8m0fnu, which has neither zero nor a sign. Ties round up.
class PowerOfTwo {
 public:
  PowerOfTwo() = default;
  explicit PowerOfTwo(float number) {
    const auto bits = std::bit_cast<std::uint32_t>(std::abs(number));
    const std::uint32_t code = bits < 0x600000 ? 0 : (bits + 0x400000) >> 23;
    code_ = static_cast<std::uint8_t>(std::min<std::uint32_t>(code, kNan));
  }
  operator float() const { return code_ == kNan ? std::nanf("") : std::ldexp(1.0F, code_ - 127); }

 private:
  static constexpr std::uint8_t kNan = 255;

  std::uint8_t code_;
};

template <typename Visit>
decltype(auto) dispatch_with_float8(ElementType type, const Visit& visit) {
  using enum SpecialCodes;
  switch (type) {
    case ElementType::kFloat8E5M2:
      return visit(std::type_identity<Float8<5, 2, 15, kIeee>>());
    case ElementType::kFloat8E4M3Fn:
      return visit(std::type_identity<Float8<4, 3, 7, kNanIsAllOnes>>());
    case ElementType::kFloat8E5M2Fnuz:
      return visit(std::type_identity<Float8<5, 2, 16, kNanIsNegativeZero>>());
    case ElementType::kFloat8E4M3Fnuz:
      return visit(std::type_identity<Float8<4, 3, 8, kNanIsNegativeZero>>());
    case ElementType::kFloat8E5M3Fnu:
      return visit(std::type_identity<Float8<5, 3, 15, kNanIsAllOnes>>());
    case ElementType::kFloat8E8M0Fnu:
      return visit(std::type_identity<PowerOfTwo>());
    default:
      return dispatch(type, visit);
  }
}

// The type of a complex number's parts. Any other type stays as it is.
ElementType part_type(ElementType type) {
  switch (type) {
    case ElementType::kComplex32:
      return ElementType::kFloat16;
    case ElementType::kBComplex32:
      return ElementType::kBFloat16;
    case ElementType::kComplex64:
      return ElementType::kFloat32;
    case ElementType::kComplex128:
      return ElementType::kFloat64;
    default:
      return type;
  }
}

std::int64_t width_of(ElementType type) { return DType::of(type).itemsize; }

// The low 64 bits of the whole part. Beyond them, a cast in C++ would be undefined.
std::uint64_t low_bits(long double number) {
  if (number >= 0 && number < 0x1p64L) return static_cast<std::uint64_t>(number);
  const bool fits = number < 0 && number >= -0x1p63L;
  return fits ? static_cast<std::int64_t>(number) : std::numeric_limits<std::int64_t>::min();
}

void visit_from_dim(const Array& array, std::int64_t dim, const char* data,
                    FunctionRef<void(const Number&)> visit) {
  if (dim == array.rank()) return visit(load_element(array.dtype.scalar, data));
  for (std::int64_t i = 0; i < array.sizes[dim]; ++i) {
    visit_from_dim(array, dim + 1, data + i * array.strides[dim], visit);
  }
}

}  // namespace

std::string Number::str() const {
  if (kind_ == NumberKind::kBool) return real_ != 0 ? "true" : "false";
  if (is_integer(kind_)) return fmt::format("{:.0f}", real_);
  const auto real = static_cast<double>(real_);
  return kind_ == NumberKind::kFloat ? fmt::format("{}", real)
                                     : fmt::format("({}{:+}j)", real, imag_);
}

ElementType promote_types(ElementType a, ElementType b) {
  using enum ElementType;
  if (a == b) return a;
  if (kind_of(a) > kind_of(b)) std::swap(a, b);
  const NumberKind lower = kind_of(a);
  const NumberKind higher = kind_of(b);
  for (const ElementType type : {a, b}) {
    const NumberKind kind = kind_of(type);
    if (kind == NumberKind::kNone || (kind == NumberKind::kFloat && width_of(type) == 1) ||
        (kind == NumberKind::kUnsigned && type != kUInt8 && higher != NumberKind::kFloat)) {
      return kUndefined;
    }
  }
  if (a == kUInt8 && b == kInt8) return kInt16;
  if (lower < NumberKind::kFloat && lower != higher) return b;
  if (higher == NumberKind::kComplex) {
    const ElementType part = promote_types(part_type(a), part_type(b));
    return part == kFloat64 ? kComplex128 : part == kFloat32 ? kComplex64 : b;
  }
  if (width_of(a) == width_of(b)) return kFloat32;  // They are float16 and bfloat16.
  return width_of(a) > width_of(b) ? a : b;
}

Number load_element(ElementType type, const void* data) {
  if (type == ElementType::kBool) return *static_cast<const char*>(data) != 0;
  if (const ElementType part = part_type(type); part != type) {
    const char* const imag = static_cast<const char*>(data) + width_of(part);
    return std::complex<long double>(load_element(part, data).real(),
                                     load_element(part, imag).real());
  }
  return dispatch_with_float8(type, [data]<typename T>(std::type_identity<T>) -> Number {
    T element;
    std::memcpy(static_cast<void*>(&element), data, sizeof element);
    return element;
  });
}

void store_element(ElementType type, const Number& number, void* data) {
  if (const ElementType part = part_type(type); part != type) {
    store_element(part, number.real(), data);
    return store_element(part, number.imag(), static_cast<char*>(data) + width_of(part));
  }
  dispatch_with_float8(type, [&]<typename T>(std::type_identity<T>) {
    T element;
    if constexpr (std::same_as<T, bool>) {
      element = number != 0;
    } else if constexpr (std::integral<T>) {
      element = static_cast<T>(low_bits(number.real()));
    } else if constexpr (std::floating_point<T>) {
      element = static_cast<T>(number.real());
    } else {
      element = T(static_cast<float>(number.real()));
    }
    std::memcpy(data, &element, sizeof element);
  });
}

Number converted(const Number& number, ElementType type) {
  std::array<char, sizeof(std::complex<double>)> element{};
  store_element(type, number, element.data());
  return load_element(type, element.data());
}

void for_each_element(const Array& array, FunctionRef<void(const Number&)> visit) {
  if (!array.device.is_cpu()) throw std::invalid_argument("the array is not on the host");
  if (element_count(array.sizes) > 0) visit_from_dim(array, 0, array.data, visit);
}

Array cast(const Array& array, ElementType type) {
  Array copy = Array::empty(array.kind, DType::of(type), array.sizes);
  char* next = copy.data;
  for_each_element(array, [&](const Number& number) {
    store_element(type, number, next);
    next += copy.dtype.itemsize;
  });
  return copy;
}

}  // namespace oxcart
