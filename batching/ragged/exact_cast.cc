#include "oxcart/batching/exact_cast.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <string>

#include "oxcart/tree/detail/elements.h"

namespace oxcart {
namespace {

bool has_fractions(ElementType type) { return kind_of(type) >= NumberKind::kFloat; }

// The bytes of a real number, or of one part of a complex one.
std::int64_t part_width(ElementType type) {
  return DType::of(type).itemsize / (kind_of(type) == NumberKind::kComplex ? 2 : 1);
}

bool holds_every_number(ElementType from, ElementType to) {
  if (promote_types(from, to) != to) return false;
  return !is_integer(kind_of(from)) || !has_fractions(to) || 2 * part_width(from) <= part_width(to);
}

// How many decimal digits a float of `type` is written with.
int digits_of(ElementType type) {
  if (type == ElementType::kBFloat16 || type == ElementType::kBComplex32) return 2;
  const std::int64_t width = part_width(type);
  return width >= 4 ? 6 : width == 2 ? 3 : 1;
}

bool reads_the_same(double written, double held, int digits) {
  if (written == held || (std::isnan(written) && std::isnan(held))) return true;
  const std::string text = fmt::format("{:.{}g}", held, digits);
  std::from_chars(text.data(), text.data() + text.size(), held);
  return written == held;
}

}  // namespace

bool survives_cast(const Array& array, ElementType type) {
  const ElementType from = array.dtype.scalar;
  if (from == type || array.nbytes() == 0) return true;
  if (kind_of(from) == NumberKind::kNone || kind_of(type) == NumberKind::kNone) return false;
  if (kind_of(from) == NumberKind::kComplex && kind_of(type) != NumberKind::kComplex) return false;
  if (holds_every_number(from, type)) return true;
  const bool may_round = has_fractions(from) && has_fractions(type);
  const int digits = digits_of(type);
  bool survives = true;
  for_each_element(array.device.is_cpu() ? array : array.to(kCpu), [&](const Number& before) {
    if (!survives) return;
    const Number after = converted(before, type);
    survives = before == after || (may_round &&
                                   reads_the_same(static_cast<double>(before.real()),
                                                  static_cast<double>(after.real()), digits) &&
                                   reads_the_same(before.imag(), after.imag(), digits));
  });
  return survives;
}

}  // namespace oxcart
