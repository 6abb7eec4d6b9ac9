// Padding on the core's own arrays.

#include <cmath>
#include <complex>
#include <limits>

#include "oxcart/batching/batcher.h"
#include "oxcart/batching/exact_cast.h"
#include "oxcart/batching/pad_arrays.h"
#include "oxcart/batching/padded_array.h"
#include "oxcart/tree/convert.h"
#include "sparse_arrays.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(PaddedArray, PadsOnEitherSideAndUnpads) {
  const std::vector items{counting_array({3}, 1), counting_array({0}), counting_array({1}, 7)};
  const PaddedArray right = PaddedArray::of(items);
  EXPECT_THAT(right.data.to_vector<std::int64_t>(), ElementsAre(1, 2, 3, 0, 0, 0, 7, 0, 0));
  EXPECT_THAT(right.mask.to_vector<bool>(), ElementsAre(1, 1, 1, 0, 0, 0, 1, 0, 0));
  EXPECT_THAT(right.sizes.to_vector<std::int64_t>(), ElementsAre(3, 0, 1));

  const PaddedArray left = PaddedArray::of(items, {.value = -1, .side = Side::kLeft}, 1);
  EXPECT_THAT(left.data.to_vector<std::int64_t>(), ElementsAre(1, -1, -1, 2, -1, -1, 3, -1, 7));
  EXPECT_TRUE(std::ranges::equal(left.unpad(), items, same_leaf));
}

TEST(PaddedArray, RandomItemsComeBackAndSparseOnesPadAlike) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::int64_t rank = between(random, 1, 3);
    const std::int64_t batch_dim = between(random, -rank - 1, rank);
    const std::int64_t sparse_dims = between(random, 0, rank);
    Pad pad{.dims = Shape(), .side = seed % 2 == 0 ? Side::kLeft : Side::kRight};
    Shape sizes(rank);
    for (std::int64_t dim = 0; dim < rank; ++dim) {
      sizes[dim] = between(random, 1, 3);
      if (random() % 2 == 0) pad.dims->push_back(dim);
    }
    std::vector<Array> items;
    std::vector<Leaf> sparse;
    for (std::int64_t count = between(random, 1, 4); count > 0; --count) {
      for (const std::int64_t dim : *pad.dims) sizes[dim] = between(random, 0, 4);
      items.push_back(random_array(random, sizes, ElementType::kInt16));
      sparse.emplace_back(to_coo(items.back(), sparse_dims));
    }
    const PaddedArray padded = PaddedArray::of(items, pad, batch_dim);
    ASSERT_TRUE(std::ranges::equal(padded.unpad(), items, same_leaf));
    const PaddedParts parts = pad_items(sparse, layout_of_items(sparse, pad, batch_dim), {});
    ASSERT_TRUE(same_leaf(to_dense(parts.data), padded.data));
  }
}

TEST(PaddedArray, LikeChecksTheDataAndFitsTheMask) {
  const PaddedArray padded =
      PaddedArray::of({counting_array({1, 2}), counting_array({1, 1})}, {.dims = Shape{1}});
  const PaddedArray wider = padded.like(counting_array({2, 2, 2}));
  EXPECT_THAT(wider.mask.to_vector<bool>(), ElementsAre(1, 1, 1, 1, 1, 0, 1, 0));
  EXPECT_THAT(wider.unpad().at(1).to_vector<std::int64_t>(), ElementsAre(4, 6));
  for (const Array& other : {counting_array({2, 1, 3}), counting_array({2, 1})}) {
    EXPECT_THAT(thrown<BatchError>([&] { padded.like(other); }), HasSubstr("is not padded like"));
  }
}

TEST(PaddedArray, TheValueIsNeverChangedIntoAnother) {
  const auto holds = [](ElementType type, Number value) {
    const std::vector items{Array::zeros({0}, type)};
    return thrown<BatchError>([&] { PaddedArray::of(items, {.value = value, .length = {3}}); }) ==
           "nothing was thrown";
  };
  EXPECT_TRUE(holds(ElementType::kUInt64, std::numeric_limits<std::uint64_t>::max()));
  EXPECT_TRUE(holds(ElementType::kBFloat16, 0.1));
  EXPECT_TRUE(holds(ElementType::kComplex32, std::complex(1.0, -2.0)));
  EXPECT_FALSE(holds(ElementType::kUInt64, -1));
  EXPECT_FALSE(holds(ElementType::kInt64, 1e30));
  EXPECT_FALSE(holds(ElementType::kInt64, std::nan("")));
  EXPECT_FALSE(holds(ElementType::kFloat16, 1e5));
  EXPECT_FALSE(holds(ElementType::kFloat8E4M3Fn, 1000.0));
  EXPECT_FALSE(holds(ElementType::kFloat8E8M0Fnu, -2.0));
}

TEST(PaddedArray, ABatchersListsTakeTheDtypeOfAnArrayIfItHoldsThem) {
  Batcher batcher({.size = 2, .pad = {{"", Pad()}}});
  batcher.stack(to_tree(std::vector{0.1, 2.0}));
  EXPECT_THAT(thrown<BatchError>([&] { batcher.stack(leaf(counting_array({1}))); }),
              HasSubstr("does not fit"));
  batcher.stack(leaf(counting_array<float>({1}, 5)));
  EXPECT_THAT(from_tree<PaddedArray>(batcher.get().value()).data.to_vector<float>(),
              ElementsAre(0.1F, 2, 5, 0));
}

TEST(SurvivesCast, AFloatNeedOnlyReadTheSame) {
  EXPECT_TRUE(survives_cast(Array::of({0.1, std::nan(""), -HUGE_VAL}), ElementType::kFloat16));
  EXPECT_TRUE(survives_cast(Array::of({std::complex(0.1, 0.2)}), ElementType::kComplex64));
  EXPECT_TRUE(survives_cast(Array::of({1 << 24}), ElementType::kFloat32));
  EXPECT_FALSE(survives_cast(Array::of({(1 << 24) + 1}), ElementType::kFloat32));
  EXPECT_FALSE(survives_cast(Array::of({1800000060.25}), ElementType::kFloat32));
  EXPECT_FALSE(survives_cast(Array::of({0.5}), ElementType::kInt64));
  EXPECT_FALSE(survives_cast(Array::of({-1}), ElementType::kUInt64));
  EXPECT_FALSE(survives_cast(Array::of({2}), ElementType::kBool));
  EXPECT_FALSE(survives_cast(Array::of({std::complex(1.0, 0.0)}), ElementType::kFloat64));
}

}  // namespace
}  // namespace oxcart::test
