#include <algorithm>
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
