#pragma once

#include <complex>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "oxcart/base/function_ref.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/small_float.h"
#include "oxcart/tree/number.h"

// The elements of arrays on the host. Their addresses need not be aligned. Each function throws
// `std::invalid_argument` for a type of `NumberKind::kNone`.

namespace oxcart {

/// As `torch.promote_types`. `kUndefined` where that refuses.
ElementType promote_types(ElementType a, ElementType b);

Number load_element(ElementType type, const void* data);
/// Converts as torch's casts do: a float is rounded or cut to an integer, an integer wraps, and a
/// real type drops the imaginary part.
void store_element(ElementType type, const Number& number, void* data);
/// What an element of `type` holds once `number` is stored in it.
Number converted(const Number& number, ElementType type);
/// In row-major order.
void for_each_element(const Array& array, FunctionRef<void(const Number&)> visit);
/// A contiguous copy. It costs some nanoseconds an element: loop with `dispatch` for bulk data.
Array cast(const Array& array, ElementType type);

/// Returns `visit(std::type_identity<T>())`, where `T` is the C++ type of an element. It also
/// throws for the 8-bit floats and the 32-bit complex types, which nothing computes with.
template <typename Visit>
decltype(auto) dispatch(ElementType type, Visit&& visit) {
  // clang-format off
  switch (type) {
    case ElementType::kBool: return visit(std::type_identity<bool>());
    case ElementType::kInt8: return visit(std::type_identity<std::int8_t>());
    case ElementType::kInt16: return visit(std::type_identity<std::int16_t>());
    case ElementType::kInt32: return visit(std::type_identity<std::int32_t>());
    case ElementType::kInt64: return visit(std::type_identity<std::int64_t>());
    case ElementType::kUInt8: return visit(std::type_identity<std::uint8_t>());
    case ElementType::kUInt16: return visit(std::type_identity<std::uint16_t>());
    case ElementType::kUInt32: return visit(std::type_identity<std::uint32_t>());
    case ElementType::kUInt64: return visit(std::type_identity<std::uint64_t>());
    case ElementType::kFloat16: return visit(std::type_identity<Float16>());
    case ElementType::kBFloat16: return visit(std::type_identity<BFloat16>());
    case ElementType::kFloat32: return visit(std::type_identity<float>());
    case ElementType::kFloat64: return visit(std::type_identity<double>());
    case ElementType::kComplex64: return visit(std::type_identity<std::complex<float>>());
    case ElementType::kComplex128: return visit(std::type_identity<std::complex<double>>());
    default: throw std::invalid_argument("the elements of this dtype are not numbers");
  }
  // clang-format on
}

}  // namespace oxcart
