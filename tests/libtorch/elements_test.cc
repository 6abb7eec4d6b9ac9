// Holds the core's element types to what libtorch does.

#include "oxcart/tree/detail/elements.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <cmath>
#include <complex>
#include <cstdint>
#include <limits>
#include <vector>

namespace oxcart {
namespace {

ElementType own_type(c10::ScalarType type) { return static_cast<ElementType>(type); }

// The number types that this libtorch has.
std::vector<c10::ScalarType> number_types() {
  std::vector<c10::ScalarType> types;
  for (int code = 0; code < static_cast<int>(c10::ScalarType::Undefined); ++code) {
    if (!DType::of_code(code) || kind_of(static_cast<ElementType>(code)) == NumberKind::kNone)
      continue;
    types.push_back(static_cast<c10::ScalarType>(code));
  }
  return types;
}

std::vector<Number> numbers_in(const Array& array) {
  std::vector<Number> numbers;
  for_each_element(array, [&](const Number& number) { numbers.push_back(number); });
  return numbers;
}

Array view_of_contiguous(const at::Tensor& tensor) {
  return Array::over(ArrayKind::kTensor, DType::of(own_type(tensor.scalar_type())), tensor.sizes(),
                     static_cast<const char*>(tensor.const_data_ptr()));
}

void expect_same_cast(const at::Tensor& source, c10::ScalarType type) {
  const std::vector<Number> ours = numbers_in(cast(view_of_contiguous(source), own_type(type)));
  const std::vector<Number> theirs = numbers_in(view_of_contiguous(source.to(type)));
  ASSERT_EQ(ours.size(), source.numel());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    if (std::isnan(ours[i].real()) && std::isnan(theirs[i].real())) continue;
    ASSERT_TRUE(ours[i] == theirs[i] &&
                std::signbit(ours[i].real()) == std::signbit(theirs[i].real()))
        << source.scalar_type() << " to " << type << ": " << ours[i].str() << ", not "
        << theirs[i].str();
  }
}

TEST(Elements, KindsAndPromotionAreTorchs) {
  ASSERT_GE(number_types().size(), 21);
  for (const c10::ScalarType a : number_types()) {
    EXPECT_EQ(is_integer(kind_of(own_type(a))), c10::isIntegralType(a, false)) << a;
    EXPECT_EQ(kind_of(own_type(a)) == NumberKind::kFloat, c10::isFloatingType(a)) << a;
    EXPECT_EQ(kind_of(own_type(a)) == NumberKind::kComplex, c10::isComplexType(a)) << a;
    for (const c10::ScalarType b : number_types()) {
      ElementType expected = ElementType::kUndefined;
      try {
        expected = own_type(c10::promoteTypes(a, b));
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
      }
      EXPECT_EQ(promote_types(own_type(a), own_type(b)), expected) << a << " and " << b;
    }
  }
}

TEST(Elements, SmallFloatsConvertAsTorchs) {
  for (const c10::ScalarType type : number_types()) {
    const std::size_t width = c10::elementSize(type);
    if (!c10::isFloatingType(type) || width > 2) continue;
    const at::Tensor codes =
        at::arange(1 << (8 * width)).to(width == 1 ? c10::kByte : c10::kShort).view(type);
    expect_same_cast(codes, c10::kFloat);

    // Every value, every tie, and the floats on both sides of each tie.
    const at::Tensor all = codes.to(c10::kFloat);
    const at::Tensor finite = std::get<0>(all.masked_select(all.isfinite()).sort());
    const at::Tensor above = finite.slice(0, 1);
    const at::Tensor below = finite.slice(0, 0, -1);
    const at::Tensor ties = above.div(2).add(below.div(2));
    expect_same_cast(at::cat({all, ties, ties.nextafter(above), ties.nextafter(below)}), type);
  }
  expect_same_cast(at::tensor({65519.0, 65520.0, -1e10, 3.4e38, 1e-30, -1e-44}), c10::kHalf);
}

TEST(Elements, CastsAreTorchs) {
  const at::Tensor small = at::tensor({0.0, 1.0, 2.5, 0.1, 100.0});
  for (const c10::ScalarType from : number_types()) {
    for (const c10::ScalarType to : number_types()) {
      if (c10::isComplexType(from) && !c10::isComplexType(to)) continue;  // Torch warns.
      expect_same_cast(small.to(from), to);
    }
  }
  const at::Tensor wide = at::tensor(std::vector<std::int64_t>{-1, 300, INT64_MAX, INT64_MIN});
  for (const c10::ScalarType to :
       {c10::kByte, c10::kShort, c10::kUInt64, c10::kFloat, c10::kBool}) {
    expect_same_cast(wide, to);
  }
}

TEST(Elements, NumberTakesWhatTorchsDoes) {
  constexpr std::uint64_t kLargest = std::numeric_limits<std::uint64_t>::max();
  enum : std::uint8_t { kToken = 7 };
  EXPECT_EQ(Number(kToken).str(), "7");
  EXPECT_EQ(Number(c10::Scalar(true)).str(), "true");
  EXPECT_EQ(Number(c10::Scalar(-3)).str(), "-3");
  EXPECT_EQ(Number(c10::Scalar(kLargest)).str(), "18446744073709551615");
  EXPECT_EQ(Number(c10::Scalar(0.5)).str(), "0.5");
  EXPECT_EQ(Number(c10::Half(1.5F)).str(), "1.5");
  EXPECT_EQ(Number(c10::complex<float>(1, -2)).str(), "(1-2j)");
  EXPECT_EQ(Number(c10::Scalar(c10::complex<double>(1, 2))), Number(std::complex<double>(1, 2)));
}

}  // namespace
}  // namespace oxcart
