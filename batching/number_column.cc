#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "column.h"

namespace oxcart {
namespace {

template <typename T>
void write(std::span<const Value> numbers, const Array& array) {
  const auto convert = [](const auto& number) {
    if constexpr (std::is_constructible_v<T, decltype(number)>) return static_cast<T>(number);
    return T{};  // Not reached: `T` is the widest type present.
  };
  std::ranges::transform(numbers, reinterpret_cast<T*>(array.data),
                         [&](const Value& number) { return std::visit(convert, number); });
}

template <typename From, typename To>
Value read(const Array& scalar) {
  From number;
  std::memcpy(&number, scalar.data, sizeof number);
  return static_cast<To>(number);
}

std::optional<Value> plain_number(const Array& scalar) {
  switch (scalar.dtype.scalar) {
    case c10::kBool:
      return read<std::uint8_t, bool>(scalar);
    case c10::kByte:
      return read<std::uint8_t, std::int64_t>(scalar);
    case c10::kChar:
      return read<std::int8_t, std::int64_t>(scalar);
    case c10::kShort:
      return read<std::int16_t, std::int64_t>(scalar);
    case c10::kInt:
      return read<std::int32_t, std::int64_t>(scalar);
    case c10::kLong:
      return read<std::int64_t, std::int64_t>(scalar);
    case c10::kUInt16:
      return read<std::uint16_t, std::int64_t>(scalar);
    case c10::kUInt32:
      return read<std::uint32_t, std::int64_t>(scalar);
    case c10::kHalf:
      return read<c10::Half, double>(scalar);
    case c10::kFloat:
      return read<float, double>(scalar);
    case c10::kDouble:
      return read<double, double>(scalar);
    default:
      return std::nullopt;
  }
}

class NumberColumn final : public Column {
 public:
  bool fits(const Leaf& leaf) const override {
    const Value* value = std::get_if<Value>(&leaf);
    return value != nullptr && number_type(*value);
  }
  std::string expected() const override { return "a number of at most 64 bits"; }

  void append(const Leaf& leaf, Rows rows, CopyPlan& /*plan*/) override {
    numbers_.insert(numbers_.end(), rows.count, std::get<Value>(leaf));
  }

  void fill(std::int64_t /*rows*/, std::int64_t count, CopyPlan& /*plan*/) override {
    numbers_.insert(numbers_.end(), count, Value(numbers_.back()));
  }

  void finish(std::int64_t /*rows*/, TreeBuilder& out) override { out.leaf(to_array(numbers_)); }

 private:
  std::vector<Value> numbers_;
};

}  // namespace

void make_numbers_plain(Tree& item, std::span<const LeafRule> rules) {
  for (std::size_t i = 0; i < rules.size(); ++i) {
    if (rules[i].values != ValueMode::kStack) continue;
    const Array* scalar = std::get_if<Array>(&item.leaves[i]);
    if (scalar == nullptr || scalar->kind != ArrayKind::kNumpyScalar) continue;
    if (std::optional<Value> number = plain_number(*scalar)) item.leaves[i] = std::move(*number);
  }
}

Array to_array(std::span<const Value> numbers) {
  const auto widest = std::ranges::max_element(numbers, {}, &Value::index);
  const c10::ScalarType type = numbers.empty() ? c10::kLong : number_type(*widest).value();
  Array array = Array::empty(ArrayKind::kTensor, DType::of(type), std::ssize(numbers));
  const auto write_all = type == c10::kBool           ? write<bool>
                         : type == c10::kLong         ? write<std::int64_t>
                         : type == c10::kFloat        ? write<float>
                         : type == c10::kDouble       ? write<double>
                         : type == c10::kComplexFloat ? write<std::complex<float>>
                                                      : write<std::complex<double>>;
  write_all(numbers, array);
  return array;
}

std::unique_ptr<Column> make_number_column() { return std::make_unique<NumberColumn>(); }

}  // namespace oxcart
