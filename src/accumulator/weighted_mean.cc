#include "accumulator/weighted_mean.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "groups/collectives/arithmetic.h"

namespace oxcart {
namespace {

ElementType widest_type(const Array& a, const Array& b) {
  const auto is_complex = [](const Array& each) {
    return kind_of(each.dtype.scalar) == NumberKind::kComplex;
  };
  return is_complex(a) || is_complex(b) ? ElementType::kComplex128 : ElementType::kFloat64;
}

// It has a pass of its own, so that no compiler fuses the product with the sum that follows. Every
// member computes that sum, and all must round alike.
Array times(const Array& array, std::int64_t weight) {
  Array product = Array::empty(ArrayKind::kTensor, array.dtype, array.sizes);
  assign_scaled(std::array{Operands{product, array}}, static_cast<double>(weight));
  return product;
}

// Where both have the same number, their mean is that, whatever the rounding has made of it.
void keep_equal_elements(const Array& mean, const Array& ours, const Array& theirs) {
  Array mean_parts = flat_view(mean, ElementType::kFloat64);
  const Array our_parts = flat_view(ours, ElementType::kFloat64);
  const Array their_parts = flat_view(theirs, ElementType::kFloat64);
  const std::span means = mean_parts.elements<double>();
  const std::span a = our_parts.elements<double>();
  const std::span b = their_parts.elements<double>();
  const std::size_t parts = mean.dtype.itemsize / sizeof(double);
  for (std::size_t at = 0; at < means.size(); at += parts) {
    if (std::ranges::equal(a.subspan(at, parts), b.subspan(at, parts))) {
      std::copy_n(&a[at], parts, &means[at]);
    }
  }
}

}  // namespace

Array widest(const Array& array) { return as_type(array, widest_type(array, array)); }

bool WeightedMean::add(const WeightedMean& other) {
  if (!other.value) return true;
  if (!value) {
    *this = other;
    return true;
  }
  if (ShapeView(value->sizes) != ShapeView(other.value->sizes)) return false;
  if (is_inexact(*value) && !are_identical(*value, *other.value)) {
    const ElementType type = widest_type(*value, *other.value);
    const Array ours = as_type(*value, type);
    const Array theirs = as_type(*other.value, type);
    const Array mean = times(ours, weight);
    add_scaled(std::array{Operands{mean, times(theirs, other.weight)}}, 1);
    divide({&mean, 1}, static_cast<double>(weight + other.weight));
    keep_equal_elements(mean, ours, theirs);
    value = mean;
  }
  weight += other.weight;
  return true;
}

}  // namespace oxcart
