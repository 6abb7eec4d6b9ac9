#include "replay/numbers.h"

#include <fmt/format.h>

#include <cstring>
#include <limits>
#include <stdexcept>

#include "oxcart/tree/detail/elements.h"
#include "oxcart/tree/detail/subtree.h"

namespace oxcart {
namespace {

// An array need not be aligned.
template <typename From, typename To>
void convert_elements(const char* data, std::vector<To>& values) {
  for (To& value : values) {
    From element;
    std::memcpy(&element, data, sizeof element);
    value = static_cast<To>(element);
    data += sizeof element;
  }
}

}  // namespace

Array read_array(ReplayArgument argument, std::string_view name) {
  const auto& [tree, root] = argument;
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  try {
    Array array = detail::Subtree(tree, name, root).to_array();
    if (!array.device.is_cpu()) return array.to(kCpu);
    const bool is_array = nodes[root].kind == NodeKind::kLeaf &&
                          std::holds_alternative<Array>(tree.leaves[nodes[root].first_leaf]);
    if (is_array || !array.holds<float>()) return array;

    array = Array::empty(array.kind, DType::of(ElementType::kFloat64), array.sizes);
    auto next = array.elements<double>().begin();
    for (std::size_t node = root; node < nodes[root].end; ++node) {
      if (nodes[node].kind != NodeKind::kLeaf) continue;
      *next++ = detail::Subtree(tree, name, node).to_double(std::numeric_limits<double>::max());
    }
    return array;
  } catch (const EncodeError& error) {
    throw std::invalid_argument(error.what());
  }
}

template <typename T>
Numbers<T> read_numbers(ReplayArgument argument, std::string_view name) {
  const Array array = read_array(argument, name);
  const NumberKind kind = kind_of(array.dtype.scalar);
  const bool is_real = kind != NumberKind::kNone && kind != NumberKind::kComplex;
  if (array.nbytes() > 0 && !(std::integral<T> ? is_integer(kind) : is_real)) {
    throw std::invalid_argument(fmt::format("{} must be {}, not {}", name,
                                            std::integral<T> ? "integers" : "real numbers",
                                            array.dtype.name()));
  }
  Numbers<T> numbers{array.sizes, std::vector<T>(element_count(array.sizes))};
  if (array.holds<float>()) {
    convert_elements<float>(array.data, numbers.values);
  } else if (array.holds<bool>()) {
    convert_elements<std::uint8_t>(array.data, numbers.values);
  } else {
    const Array exact = array.holds<T>() ? array : cast(array, element_type_of<T>());
    convert_elements<T>(exact.data, numbers.values);
  }
  return numbers;
}

template Numbers<double> read_numbers(ReplayArgument, std::string_view);
template Numbers<std::int64_t> read_numbers(ReplayArgument, std::string_view);

}  // namespace oxcart
