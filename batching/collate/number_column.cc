#include <complex>
#include <limits>
#include <optional>
#include <vector>

#include "collate/column.h"
#include "oxcart/tree/detail/elements.h"

namespace oxcart {
namespace {

// Needs a leaf that has a `number_type`.
Number read_number(const Leaf& leaf) {
  if (const auto* scalar = std::get_if<Array>(&leaf)) {
    return load_element(scalar->dtype.scalar, scalar->data);
  }
  const auto& value = std::get<Value>(leaf);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* z = std::get_if<std::complex<double>>(&value)) return *z;
  return std::get<std::int64_t>(value);
}

// The 64-bit type of the same kind.
ElementType widened(ElementType type) {
  if (kind_of(type) == NumberKind::kComplex) return ElementType::kComplex128;
  return kind_of(type) == NumberKind::kFloat ? ElementType::kFloat64 : ElementType::kInt64;
}

// The dtype for some numbers, and whether it holds them all.
struct NumberRange {
  // Needs a leaf that has a `number_type`.
  NumberRange with(const Leaf& leaf) const {
    const Number number = read_number(leaf);
    const long double whole = is_integer(number.kind()) ? number.real() : 0;
    return {common_type(type, number_type(leaf).value()),
            exceeds_int64 || whole > std::numeric_limits<std::int64_t>::max(),
            exceeds_float64 || static_cast<double>(whole) != whole};
  }
  bool is_exact() const {
    if (type == ElementType::kInt64) return !exceeds_int64;
    return kind_of(type) < NumberKind::kFloat || !exceeds_float64;
  }

  ElementType type = ElementType::kBool;
  bool exceeds_int64 = false;
  bool exceeds_float64 = false;
};

Array numbers_as(ElementType type, std::span<const Number> numbers) {
  Array array = Array::empty(ArrayKind::kTensor, DType::of(type), {std::ssize(numbers)});
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    store_element(type, numbers[i], array.data + i * array.dtype.itemsize);
  }
  return array;
}

class NumberColumn final : public Column {
 public:
  bool fits(const Leaf& leaf) const override {
    return number_type(leaf) && range_.with(leaf).is_exact();
  }
  std::string expected() const override {
    return "a number that one dtype of at most 64 bits holds exactly, along with the " +
           DType::of(range_.type).name() + " ones before it";
  }

  void append(const Leaf& leaf, Rows rows, CopyPlan& /*plan*/) override {
    range_ = range_.with(leaf);
    numbers_.insert(numbers_.end(), rows.count, read_number(leaf));
  }

  void fill(std::int64_t /*rows*/, std::int64_t count, CopyPlan& /*plan*/) override {
    numbers_.insert(numbers_.end(), count, Number(numbers_.back()));
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override {
    out.leaf(numbers_as(range_.type, numbers_));
  }

 private:
  NumberRange range_;
  std::vector<Number> numbers_;
};

}  // namespace

// Torch's own promotion would give float32 for int64 and float32, which holds few integers.
ElementType common_type(ElementType a, ElementType b) {
  if (a == b || b == ElementType::kBool) return a;
  if (a == ElementType::kBool) return b;
  const ElementType narrow =
      widened(a) == widened(b) ? promote_types(a, b) : ElementType::kUndefined;
  return narrow != ElementType::kUndefined ? narrow : promote_types(widened(a), widened(b));
}

std::optional<ElementType> number_type(const Value& value) {
  if (std::holds_alternative<bool>(value)) return ElementType::kBool;
  if (std::holds_alternative<std::int64_t>(value)) return ElementType::kInt64;
  if (std::holds_alternative<double>(value)) return ElementType::kFloat64;
  if (std::holds_alternative<std::complex<double>>(value)) return ElementType::kComplex128;
  return std::nullopt;
}

std::optional<ElementType> number_type(const Leaf& leaf) {
  if (const auto* value = std::get_if<Value>(&leaf)) return number_type(*value);
  const auto* scalar = std::get_if<Array>(&leaf);
  if (scalar == nullptr || scalar->kind != ArrayKind::kNumpyScalar || scalar->rank() != 0 ||
      kind_of(scalar->dtype.scalar) == NumberKind::kNone) {
    return std::nullopt;
  }
  return scalar->dtype.scalar;
}

std::optional<Array> array_of_numbers(std::span<const Leaf> leaves, ElementType least) {
  NumberRange range{least};
  std::vector<Number> numbers;
  numbers.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    if (!number_type(leaf)) return std::nullopt;
    range = range.with(leaf);
    numbers.push_back(read_number(leaf));
  }
  if (!range.is_exact()) return std::nullopt;
  Array array = numbers_as(numbers.empty() ? widened(least) : range.type, numbers);
  array.is_from_list = true;
  return array;
}

std::unique_ptr<Column> make_number_column() { return std::make_unique<NumberColumn>(); }

}  // namespace oxcart
