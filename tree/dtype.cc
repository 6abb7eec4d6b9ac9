#include "oxcart/tree/dtype.h"

#include <array>
#include <string_view>

namespace oxcart {
namespace {

struct ElementTypeInfo {
  std::string_view name;
  std::int64_t itemsize;  // Zero for a quantized type, which no dense array has.
  NumberKind kind = NumberKind::kNone;
};

// By the value of `ElementType`.
constexpr auto kElementTypes = std::to_array<ElementTypeInfo>({
    {"uint8", 1, NumberKind::kUnsigned},
    {"int8", 1, NumberKind::kSigned},
    {"int16", 2, NumberKind::kSigned},
    {"int32", 4, NumberKind::kSigned},
    {"int64", 8, NumberKind::kSigned},
    {"float16", 2, NumberKind::kFloat},
    {"float32", 4, NumberKind::kFloat},
    {"float64", 8, NumberKind::kFloat},
    {"complex32", 4, NumberKind::kComplex},
    {"complex64", 8, NumberKind::kComplex},
    {"complex128", 16, NumberKind::kComplex},
    {"bool", 1, NumberKind::kBool},
    {"qint8", 0},
    {"quint8", 0},
    {"qint32", 0},
    {"bfloat16", 2, NumberKind::kFloat},
    {"quint4x2", 0},
    {"quint2x4", 0},
    {"bits1x8", 1},
    {"bits2x4", 1},
    {"bits4x2", 1},
    {"bits8", 1},
    {"bits16", 2},
    {"float8_e5m2", 1, NumberKind::kFloat},
    {"float8_e4m3fn", 1, NumberKind::kFloat},
    {"float8_e5m2fnuz", 1, NumberKind::kFloat},
    {"float8_e4m3fnuz", 1, NumberKind::kFloat},
    {"uint16", 2, NumberKind::kUnsigned},
    {"uint32", 4, NumberKind::kUnsigned},
    {"uint64", 8, NumberKind::kUnsigned},
    {"uint1", 1},
    {"uint2", 1},
    {"uint3", 1},
    {"uint4", 1},
    {"uint5", 1},
    {"uint6", 1},
    {"uint7", 1},
    {"int1", 1},
    {"int2", 1},
    {"int3", 1},
    {"int4", 1},
    {"int5", 1},
    {"int6", 1},
    {"int7", 1},
    {"float8_e8m0fnu", 1, NumberKind::kFloat},
    {"float4_e2m1fn_x2", 1},
    {"bcomplex32", 4, NumberKind::kComplex},
    {"float8_e5m3fnu", 1, NumberKind::kFloat},
});

const ElementTypeInfo& info_of(ElementType scalar) {
  return kElementTypes.at(static_cast<std::size_t>(scalar));
}

}  // namespace

NumberKind kind_of(ElementType type) {
  return type == ElementType::kUndefined ? NumberKind::kNone : info_of(type).kind;
}

DType DType::of(ElementType scalar) { return {scalar, info_of(scalar).itemsize, {}}; }

std::optional<DType> DType::of_code(std::uint8_t code) {
  if (code >= kElementTypes.size() || kElementTypes[code].itemsize == 0) return std::nullopt;
  return of(static_cast<ElementType>(code));
}

std::string DType::name() const {
  return numpy.empty() ? std::string(info_of(scalar).name) : numpy;
}

}  // namespace oxcart
