#include <c10/core/DynamicCast.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <optional>
#include <vector>

#include "collate/column.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64, "it must hold any 64-bit integer");

struct TypedNumber {
  c10::ScalarType type;
  long double real;
  double imag = 0;
};

TypedNumber read_numpy_scalar(const Array& scalar) {
  const c10::ScalarType type = torch_type(scalar.dtype);
  alignas(c10::complex<double>) std::array<char, sizeof(c10::complex<double>)> aligned{};
  std::memcpy(aligned.data(), scalar.data, scalar.dtype.itemsize);
  if (type == c10::kUInt64) {
    return {type, static_cast<long double>(c10::load<std::uint64_t>(aligned.data()))};
  }
  if (type == c10::kLong) {
    return {type, static_cast<long double>(c10::load<std::int64_t>(aligned.data()))};
  }
  const auto z = c10::fetch_and_cast<c10::complex<double>>(type, aligned.data());
  return {type, z.real(), z.imag()};
}

// Needs a leaf that has a `number_type`.
TypedNumber read_number(const Leaf& leaf) {
  if (const auto* scalar = std::get_if<Array>(&leaf)) return read_numpy_scalar(*scalar);
  const auto& value = std::get<Value>(leaf);
  const c10::ScalarType type = number_type(value).value();
  if (const auto* flag = std::get_if<bool>(&value)) return {type, *flag ? 1.0L : 0.0L};
  if (const auto* real = std::get_if<double>(&value)) return {type, *real};
  if (const auto* z = std::get_if<std::complex<double>>(&value))
    return {type, z->real(), z->imag()};
  return {type, static_cast<long double>(std::get<std::int64_t>(value))};
}

void write_number(const TypedNumber& number, c10::ScalarType type, void* target) {
  if (type == c10::kUInt64) {
    *static_cast<std::uint64_t*>(target) = static_cast<std::uint64_t>(number.real);
  } else if (type == c10::kLong) {
    *static_cast<std::int64_t*>(target) = static_cast<std::int64_t>(number.real);
  } else {
    c10::cast_and_store(type, target,
                        c10::complex<double>(static_cast<double>(number.real), number.imag));
  }
}

// The 64-bit type of the same kind.
c10::ScalarType widened(c10::ScalarType type) {
  if (c10::isComplexType(type)) return c10::kComplexDouble;
  return c10::isFloatingType(type) ? c10::kDouble : c10::kLong;
}

// The dtype for some numbers, and whether it holds them all.
struct NumberRange {
  NumberRange with(const TypedNumber& number) const {
    const bool is_integer = c10::isIntegralType(number.type, false);
    return {common_type(type, number.type),
            exceeds_int64 || (is_integer && number.real > std::numeric_limits<std::int64_t>::max()),
            exceeds_float64 || (is_integer && static_cast<double>(number.real) != number.real)};
  }
  bool is_exact() const {
    return type == c10::kLong ? !exceeds_int64 : widened(type) == c10::kLong || !exceeds_float64;
  }

  c10::ScalarType type = c10::kBool;
  bool exceeds_int64 = false;
  bool exceeds_float64 = false;
};

Array numbers_as(c10::ScalarType type, std::span<const TypedNumber> numbers) {
  Array array = Array::empty(ArrayKind::kTensor, dtype_of(type), {std::ssize(numbers)});
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    write_number(numbers[i], type, array.data + i * array.dtype.itemsize);
  }
  return array;
}

class NumberColumn final : public Column {
 public:
  bool fits(const Leaf& leaf) const override {
    return number_type(leaf) && range_.with(read_number(leaf)).is_exact();
  }
  std::string expected() const override {
    return "a number that one dtype of at most 64 bits holds exactly, along with the " +
           dtype_of(range_.type).name() + " ones before it";
  }

  void append(const Leaf& leaf, Rows rows, CopyPlan& /*plan*/) override {
    const TypedNumber number = read_number(leaf);
    range_ = range_.with(number);
    numbers_.insert(numbers_.end(), rows.count, number);
  }

  void fill(std::int64_t /*rows*/, std::int64_t count, CopyPlan& /*plan*/) override {
    numbers_.insert(numbers_.end(), count, TypedNumber(numbers_.back()));
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override {
    out.leaf(numbers_as(range_.type, numbers_));
  }

 private:
  NumberRange range_;
  std::vector<TypedNumber> numbers_;
};

}  // namespace

// Torch's own promotion would give float32 for int64 and float32, which holds few integers.
c10::ScalarType common_type(c10::ScalarType a, c10::ScalarType b) {
  if (a == b || b == c10::kBool) return a;
  if (a == c10::kBool) return b;
  const bool stays_narrow = widened(a) == widened(b) && !c10::isBarebonesUnsignedType(a) &&
                            !c10::isBarebonesUnsignedType(b);
  return stays_narrow ? c10::promoteTypes(a, b) : c10::promoteTypes(widened(a), widened(b));
}

std::optional<c10::ScalarType> number_type(const Value& value) {
  if (std::holds_alternative<bool>(value)) return c10::kBool;
  if (std::holds_alternative<std::int64_t>(value)) return c10::kLong;
  if (std::holds_alternative<double>(value)) return c10::kDouble;
  if (std::holds_alternative<std::complex<double>>(value)) return c10::kComplexDouble;
  return std::nullopt;
}

std::optional<c10::ScalarType> number_type(const Leaf& leaf) {
  constexpr std::array kNumpyTypes{
      c10::kFloat,  c10::kDouble, c10::kLong,         c10::kInt,          c10::kBool,
      c10::kHalf,   c10::kShort,  c10::kChar,         c10::kByte,         c10::kUInt16,
      c10::kUInt32, c10::kUInt64, c10::kComplexFloat, c10::kComplexDouble};
  if (const auto* value = std::get_if<Value>(&leaf)) return number_type(*value);
  const auto* scalar = std::get_if<Array>(&leaf);
  if (scalar == nullptr || scalar->kind != ArrayKind::kNumpyScalar || scalar->rank() != 0 ||
      std::ranges::find(kNumpyTypes, torch_type(scalar->dtype)) == kNumpyTypes.end()) {
    return std::nullopt;
  }
  return torch_type(scalar->dtype);
}

std::optional<Array> to_array(std::span<const Leaf> leaves, c10::ScalarType least) {
  NumberRange range{least};
  std::vector<TypedNumber> numbers;
  numbers.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    if (!number_type(leaf)) return std::nullopt;
    range = range.with(numbers.emplace_back(read_number(leaf)));
  }
  if (!range.is_exact()) return std::nullopt;
  Array array = numbers_as(numbers.empty() ? widened(least) : range.type, numbers);
  array.is_from_list = true;
  return array;
}

std::unique_ptr<Column> make_number_column() { return std::make_unique<NumberColumn>(); }

}  // namespace oxcart
