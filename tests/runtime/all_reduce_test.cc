// Reductions of arrays, with no framework.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <complex>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "../batching/trees.h"
#include "fake_arithmetic.h"
#include "groups.h"
#include "oxcart/tree/detail/elements.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class AllReduce : public WithBroker {
 protected:
  // Of one array from each member. All must get the same bits.
  Array reduce(const std::vector<Array>& arrays, ReduceOp op = ReduceOp::kSum) {
    std::vector<Future<Tree>> results;
    results.reserve(arrays.size());
    for (std::size_t rank = 0; rank < arrays.size(); ++rank) {
      results.push_back(groups.at(rank).all_reduce(leaf(arrays[rank]), op));
    }
    for (const auto& result : results) result.wait(soon());
    const Array first = array_at(results[0].result());
    for (const auto& result : results) {
      EXPECT_TRUE(same_leaf(array_at(result.result()).to(kCpu), first.to(kCpu)));
    }
    return first;
  }

  // Of one element from each member.
  template <typename T>
  Array reduce_one(const std::vector<T>& elements, ReduceOp op = ReduceOp::kSum) {
    std::vector<Array> arrays;
    arrays.reserve(elements.size());
    for (const T element : elements) arrays.push_back(Array::of<T>({element}).to(device));
    return reduce(arrays, op);
  }

  template <typename T>
  void expect_exact_or_refused() {
    constexpr T kLeast = std::numeric_limits<T>::min();
    constexpr T kMost = std::numeric_limits<T>::max();
    EXPECT_THAT(reduce_one<T>({kMost - 2, 1, 1}).template to_vector<T>(), ElementsAre(kMost));
    EXPECT_THAT(reduce_one<T>({kMost, kMost, kLeast}, ReduceOp::kMin).template to_vector<T>(),
                ElementsAre(kLeast));
    EXPECT_THAT(thrown<rpc::Error>([&] { reduce_one<T>({kMost, 0, 1}); }),
                HasSubstr("does not fit"));
    if constexpr (kLeast < 0) {
      EXPECT_THAT(reduce_one<T>({kMost, kMost, kLeast}).template to_vector<T>(),
                  ElementsAre(kMost - 1));
      EXPECT_THAT(thrown<rpc::Error>([&] { reduce_one<T>({kLeast, kLeast, kLeast}); }),
                  HasSubstr("does not fit"));
    }
  }

  ArrayDevice device = kCpu;
  std::vector<Group> groups = found({{}, {}, {}});
};

TEST_F(AllReduce, TakesEveryOpOnEveryRealType) {
  using enum ElementType;
  // Long enough for the vectorised part of a loop and for its remainder.
  const auto repeated = [](double a, double b, ElementType type) {
    std::vector<double> values(201, a);
    for (std::size_t i = 1; i < values.size(); i += 2) values[i] = b;
    return cast(Array::of(values), type);
  };
  for (const ElementType type : {kUInt8, kInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kFloat16,
                                 kBFloat16, kFloat32, kFloat64}) {
    SCOPED_TRACE(DType::of(type).name());
    const std::vector arrays{repeated(0, 9, type), repeated(6, 1, type), repeated(3, 2, type)};
    const ElementType mean = is_integer(kind_of(type)) ? kFloat64 : type;
    EXPECT_TRUE(same_leaf(reduce(arrays), repeated(9, 12, type)));
    EXPECT_TRUE(same_leaf(reduce(arrays, ReduceOp::kMean), repeated(3, 4, mean)));
    EXPECT_TRUE(same_leaf(reduce(arrays, ReduceOp::kMin), repeated(0, 1, type)));
    EXPECT_TRUE(same_leaf(reduce(arrays, ReduceOp::kMax), repeated(6, 9, type)));
  }
}

TEST_F(AllReduce, CountsBoolsAndAveragesComplexNumbers) {
  EXPECT_THAT(reduce_one<bool>({true, false, true}).to_vector<std::int64_t>(), ElementsAre(2));
  EXPECT_THAT(reduce_one<bool>({true, false, true}, ReduceOp::kMin).to_vector<bool>(),
              ElementsAre(false));
  using Complex = std::complex<double>;
  EXPECT_THAT(reduce_one<Complex>({{1, 2}, {2, 4}, {0, 6}}, ReduceOp::kMean).to_vector<Complex>(),
              ElementsAre(Complex(1, 4)));
}

TEST_F(AllReduce, ASumOfIntegersIsExactOrRefused) {
  expect_exact_or_refused<std::uint8_t>();
  expect_exact_or_refused<std::int16_t>();
  expect_exact_or_refused<std::int32_t>();
  expect_exact_or_refused<std::uint32_t>();
  expect_exact_or_refused<std::int64_t>();
}

TEST_F(AllReduce, ANanWinsWhicheverMemberHasIt) {
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    for (std::size_t rank = 0; rank < 3; ++rank) {
      std::vector<float> elements{1, 2, 3};
      elements[rank] = std::numeric_limits<float>::quiet_NaN();
      EXPECT_THAT(reduce_one(elements, op).to_vector<float>(), ElementsAre(testing::IsNan()));
    }
  }
}

TEST_F(AllReduce, TakesArraysOfAnyStridesAndOfNoElements) {
  const Array grid = transposed(counting_array<float>({2, 3}));
  EXPECT_THAT(reduce({grid, grid, grid}).to_vector<float>(), ElementsAre(0, 9, 3, 12, 6, 15));
  const Array none = Array::zeros<std::int64_t>({0, 2});
  EXPECT_TRUE(same_leaf(reduce({none, none, none}), none));
}

TEST_F(AllReduce, ALargeArrayGoesRoundInBlocksAndIsSplitBetweenThreads) {
  const Array large = counting_array<float>({(2 << 20) + 5});
  EXPECT_TRUE(same_leaf(reduce({large, large, large}, ReduceOp::kMean), large));
}

TEST(AsType, RoundsADoubleToANarrowFloatOnce) {
  constexpr double kTie = 1 + 0x1p-11;  // Between two neighbours in float16.
  constexpr double kEndless = std::numeric_limits<double>::infinity();
  const Array doubles = Array::of<double>(
      {kTie, kTie + 1e-12, -kTie - 1e-12, kTie + 0x1p-10 - 1e-12, 1e-300, 1e300, -kEndless});
  const Array halves = as_type(doubles, ElementType::kFloat16);
  EXPECT_THAT(as_type(halves, ElementType::kFloat64).to_vector<double>(),
              ElementsAre(1, 1 + 0x1p-10, -1 - 0x1p-10, 1 + 0x1p-10, 0, kEndless, -kEndless));
}

// Leaves all to the ring, and notes the current GPU of the reducer's thread.
class DeviceSpy final : public Backend {
 public:
  DeviceSpy(FakeAccelerator& accelerator, std::vector<ArrayDevice>& seen)
      : accelerator_(accelerator), seen_(seen) {}
  bool reduce(const Array& /*flat*/, ReduceOp /*op*/) override {
    seen_.push_back(accelerator_.current());
    return false;
  }

 private:
  FakeAccelerator& accelerator_;
  std::vector<ArrayDevice>& seen_;
};

TEST_F(AllReduce, ArraysOnAGpuAreReducedThereByAThreadThatHasMadeItCurrent) {
  const InstalledFake accelerator;
  const FakeArithmetic arithmetic;
  std::vector<ArrayDevice> seen;
  groups = found({{}, {}, {.make_backend = [&](const auto& /*communicator*/) {
                    return std::make_unique<DeviceSpy>(*accelerator.get(), seen);
                  }}});
  device = gpu(1);

  const Array half = cast(Array::of<float>({60'000}), ElementType::kFloat16);
  const Array mean = reduce({half.to(device), half.to(device), half.to(device)}, ReduceOp::kMean);
  EXPECT_EQ(mean.device, device);
  EXPECT_TRUE(same_leaf(mean.to(kCpu), half));
  expect_exact_or_refused<std::int32_t>();
  expect_exact_or_refused<std::int64_t>();
  EXPECT_THAT(seen, testing::AllOf(testing::Not(testing::IsEmpty()), testing::Each(device)));
}

}  // namespace
}  // namespace oxcart::test
