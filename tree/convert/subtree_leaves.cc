// Reads numbers, texts and tensors, in each of the forms that callers give them.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "oxcart/tree/detail/elements.h"
#include "oxcart/tree/detail/subtree.h"
#include "oxcart/tree/detail/write.h"

namespace oxcart::detail {
namespace {

// None for a dtype that is no number's.
Value element_of(const Array& scalar) {
  if (!scalar.device.is_cpu()) return element_of(scalar.to(kCpu));
  const NumberKind kind = kind_of(scalar.dtype.scalar);
  if (kind == NumberKind::kNone) return {};
  const Number number = load_element(scalar.dtype.scalar, scalar.data);
  switch (kind) {
    case NumberKind::kBool:
      return number.real() != 0;
    case NumberKind::kUnsigned:
      return unsigned_value(static_cast<std::uint64_t>(number.real()));
    case NumberKind::kSigned:
      return static_cast<std::int64_t>(number.real());
    case NumberKind::kFloat:
      return static_cast<double>(number.real());
    default:
      return std::complex(static_cast<double>(number.real()), number.imag());
  }
}

std::optional<std::uint64_t> as_unsigned(const Value& number) {
  if (const auto* small = std::get_if<std::int64_t>(&number)) {
    return *small < 0 ? std::nullopt : std::optional<std::uint64_t>(*small);
  }
  const auto* large = std::get_if<BigInt>(&number);
  constexpr std::size_t kWidth = sizeof(std::uint64_t);
  if (large == nullptr || large->bytes.size() <= kWidth ||
      large->bytes.find_first_not_of('\0', kWidth) != std::string::npos) {
    return std::nullopt;
  }
  return ByteReader(large->bytes).take<std::uint64_t>();
}

template <typename Element>
Array array_of_numbers(const std::vector<Value>& numbers, ShapeView shape) {
  Array array = Array::empty(ArrayKind::kTensor, DType::of(element_type_of<Element>()), shape);
  std::ranges::transform(numbers, array.elements<Element>().begin(), [](const Value& number) {
    return std::visit(
        []<typename Held>(const Held& held) {
          if constexpr (std::is_arithmetic_v<Held>) return static_cast<Element>(held);
          return Element();
        },
        number);
  });
  return array;
}

template <typename... Kinds>
bool holds(const Value& value) {
  return (std::holds_alternative<Kinds>(value) || ...);
}

}  // namespace

const Array* Subtree::array() const {
  const auto* array = std::get_if<Array>(leaf_);
  return array != nullptr && array->kind != ArrayKind::kBatchSize ? array : nullptr;
}

Value Subtree::number() const {
  if (array() != nullptr && array()->rank() == 0) return element_of(*array());
  if (typed() != nullptr) {
    Value plain;
    with_literal([&plain](const Subtree& literal) { plain = literal.number(); });
    return plain;
  }
  const auto* value = std::get_if<Value>(leaf_);
  const bool is_number =
      value != nullptr && holds<bool, std::int64_t, BigInt, double, std::complex<double>>(*value);
  return is_number ? *value : Value();
}

bool Subtree::is_none() const {
  return std::get_if<std::monostate>(std::get_if<Value>(leaf_)) != nullptr;
}

bool Subtree::to_bool() const {
  const Value value = number();
  if (!holds<bool>(value)) refuse("a bool");
  return std::get<bool>(value);
}

std::int64_t Subtree::to_signed(std::int64_t least, std::int64_t most) const {
  const Value value = number();
  if (!holds<std::int64_t, BigInt>(value)) refuse("an int");
  const auto* small = std::get_if<std::int64_t>(&value);
  if (small == nullptr || *small < least || *small > most) {
    refuse(fmt::format("an int from {} to {}", least, most));
  }
  return *small;
}

std::uint64_t Subtree::to_unsigned(std::uint64_t most) const {
  const Value value = number();
  if (!holds<std::int64_t, BigInt>(value)) refuse("an int");
  const std::optional<std::uint64_t> result = as_unsigned(value);
  if (!result || *result > most) refuse(fmt::format("an int from 0 to {}", most));
  return *result;
}

void Subtree::check_range(double number, long double most) const {
  if (!std::isfinite(number) || std::abs(number) <= most) return;
  refuse(fmt::format("a float of at most {:g} in size", static_cast<double>(most)));
}

double Subtree::to_double(long double most) const {
  const Value value = number();
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return static_cast<double>(*whole);
  if (const auto large = as_unsigned(value)) return static_cast<double>(*large);
  if (!holds<double>(value)) refuse(holds<BigInt>(value) ? "a float, or a 64-bit int" : "a float");
  check_range(std::get<double>(value), most);
  return std::get<double>(value);
}

std::complex<double> Subtree::to_complex(long double most) const {
  const Value value = number();
  if (holds<std::int64_t, BigInt, double>(value)) return to_double(most);
  if (!holds<std::complex<double>>(value)) refuse("a complex number");
  const auto number = std::get<std::complex<double>>(value);
  for (const double part : {number.real(), number.imag()}) check_range(part, most);
  return number;
}

std::string Subtree::to_text(std::string_view expected) const {
  if (typed() != nullptr) {
    std::string text;
    with_literal([&](const Subtree& literal) { text = literal.to_text(expected); });
    return text;
  }
  const auto* value = std::get_if<Value>(leaf_);
  if (const auto* text = std::get_if<std::string>(value)) return *text;
  if (const auto* bytes = std::get_if<Bytes>(value)) return bytes->bytes;
  refuse(expected);
}

Array Subtree::to_array() const {
  if (const Array* const found = array(); found != nullptr && found->dtype.numpy.empty()) {
    Array dense = found->buffer && found->is_contiguous() ? *found : found->clone();
    dense.kind = ArrayKind::kTensor;
    return dense;
  }
  if (composite() != nullptr) refuse("a dense tensor");
  if (leaf_ != nullptr ? holds<std::monostate>(number()) : !is_sequence()) refuse("a tensor");
  if (is_in_batch()) refuse("a tensor or an array, to be batched");

  // The dtype is the one that torch.tensor would choose.
  const Shape shape = list_shape();
  std::vector<Value> numbers;
  gather_numbers(shape, numbers);
  if (numbers.empty() || std::ranges::any_of(numbers, holds<double>)) {
    return array_of_numbers<float>(numbers, shape);
  }
  return std::ranges::all_of(numbers, holds<bool>) ? array_of_numbers<bool>(numbers, shape)
                                                   : array_of_numbers<std::int64_t>(numbers, shape);
}

// By the first item at each depth.
Shape Subtree::list_shape() const {
  Shape shape;
  const std::span<const TreeNode> nodes = tree_.structure.nodes();
  for (std::size_t at = node_; nodes[at].kind != NodeKind::kLeaf; ++at) {
    shape.push_back(static_cast<std::int64_t>(nodes[at].arity));
    if (nodes[at].arity == 0) break;
  }
  if (shape.size() > kMaxRank) refuse("a tensor");
  return shape;
}

void Subtree::gather_numbers(ShapeView shape, std::vector<Value>& numbers) const {
  if (shape.empty()) {
    if (array() != nullptr && array()->rank() > 0) refuse("a number: stack the tensors first");
    if (!holds<bool, std::int64_t, double>(numbers.emplace_back(number()))) {
      refuse("a real number of at most 64 bits");
    }
    return;
  }
  if (leaf_ != nullptr || !is_sequence() || std::cmp_not_equal(item_count(), shape[0])) {
    refuse(fmt::format("a list of {}", shape[0]));
  }
  for_each_item([&](const Subtree& item) { item.gather_numbers(shape.subspan(1), numbers); });
}

}  // namespace oxcart::detail
