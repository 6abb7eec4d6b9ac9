// Structures, values, and the copy plans that move arrays.

#include <array>
#include <cmath>
#include <cstring>

#include "fake_framework.h"
#include "oxcart/batching/collation.h"
#include "oxcart/batching/copy_plan.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Tree none() { return leaf(Value()); }

TEST(Structure, NamesEachLeafByItsPath) {
  const Tree obs = dict({{"empty", list({})}, {"frames", list({none(), none()})}});
  const Structure structure = arguments({none()}, {{"obs", obs}}).structure;
  ASSERT_EQ(structure.leaf_count(), 3U);
  EXPECT_EQ(structure.leaf_path(0), "0");
  EXPECT_EQ(structure.leaf_path(2), "obs.frames.1");
  EXPECT_EQ(structure.depth(), 2U);
  EXPECT_EQ(quote_path(Structure().leaf_path(0)), "the root");
}

TEST(Structure, IsRememberedOnlyWhileTheRecentOnesAreFewOrSmall) {
  const auto list_of = [](std::size_t count) {
    return list(std::vector<Tree>(count, none())).structure;
  };
  const Structure first = list_of(16'000);
  EXPECT_EQ(list_of(16'000).nodes().data(), first.nodes().data());
  // Any two of these fill the budget, so at most two can be kept.
  std::vector<Structure> large;
  for (std::size_t count = 16'001; count <= 16'008; ++count) large.push_back(list_of(count));
  EXPECT_LE(std::ranges::count_if(large,
                                  [](const Structure& each) {
                                    const Structure again = Structure::parse(each.bytes());
                                    return again.nodes().data() == each.nodes().data();
                                  }),
            2);
}

TEST(Structure, MatchesByKeyAtEveryDepth) {
  const Structure a = dict({{"a", none()}, {"b", dict({{"x", none()}, {"y", none()}})}}).structure;
  const Structure b = dict({{"b", dict({{"y", none()}, {"x", none()}})}, {"a", none()}}).structure;
  EXPECT_FALSE(a == b);
  EXPECT_TRUE(a.matches(b));
  EXPECT_EQ(a.sorted_hash(), b.sorted_hash());
  EXPECT_TRUE(std::ranges::equal(b.sorted_leaves(), std::vector<std::size_t>{2, 1, 0}));
}

TEST(Structure, SaysWhereAnotherDeparts) {
  const auto difference = [](const Tree& expected, const Tree& came) {
    EXPECT_FALSE(expected.structure.matches(came.structure));
    return expected.structure.difference(came.structure);
  };
  const Tree one = dict({{"k", list({none()})}});
  const Tree more = dict({{"k", list({none()})}, {"a", none()}});
  EXPECT_EQ(difference(one, dict({{"k", list({none(), none()})}})),
            "at 'k': expected list of length 1, but got list of length 2");
  EXPECT_EQ(difference(one, none()), "at the root: expected dict of length 1, but got a leaf");
  EXPECT_EQ(difference(one, more), "at 'a': expected no such key");
  EXPECT_EQ(difference(more, one), "at 'a': expected this key, but it is missing");
}

TEST(Structure, RefusesADepthThatWouldExhaustTheStack) {
  const auto nested = [](std::size_t depth) {
    std::string bytes;
    while (depth-- > 0) bytes += "\1\1";
    return Structure::parse(bytes + '\0');
  };
  EXPECT_EQ(nested(kMaxDepth).depth(), kMaxDepth);
  EXPECT_THAT(thrown<EncodeError>([&] { nested(1'000'000); }), HasSubstr("too deep"));
}

TEST(ValueRules, TheLongestPathWins) {
  const ValueRules rules{ValueMode::kMatch, {{"a", ValueMode::kEach}, {"a.1", ValueMode::kStack}}};
  const Tree tree = dict({{"a", list({none(), none()})}, {"ab", none()}});
  std::vector<ValueMode> modes;
  for (const LeafRule& rule : resolve_rules(tree.structure, rules, {})) {
    modes.push_back(rule.values);
  }
  EXPECT_THAT(modes, ElementsAre(ValueMode::kEach, ValueMode::kStack, ValueMode::kMatch));
}

TEST(Value, IsComparedByTypeAndBits) {
  EXPECT_TRUE(identical(std::nan(""), std::nan("")));
  EXPECT_FALSE(identical(std::int64_t{1}, 1.0));
  EXPECT_FALSE(identical(std::string("a"), Bytes{"a"}));
}

TEST(Value, IsDescribedBrieflyAndInUtf8) {
  EXPECT_EQ(describe(Value(1.0)), "1.0");
  EXPECT_EQ(describe(Value(1e300)), "1e+300");
  EXPECT_EQ(describe(Value(Bytes{"a\xff\n"})), R"(b'a\xff\x0a')");
  const std::string start(59, 'a');
  EXPECT_EQ(describe(Value(start + "éé")), "'" + start + "é...'");
  EXPECT_LT(describe(Value(std::string(1000, '\x80'))).size(), 100U);
}

// Copies one element at a time, with no use of a plan.
void copy_slowly(const Array& target, const Array& source) {
  if (source.rank() == 0) {
    std::memcpy(target.data, source.data, source.dtype.itemsize);
    return;
  }
  for (std::int64_t i = 0; i < source.sizes[0]; ++i) {
    copy_slowly(target.select(0, i), source.select(0, i));
  }
}

std::string_view bytes_in(const Array& array) { return {array.data, array.nbytes()}; }

TEST(CopyPlan, AgreesWithAPlainLoopOnRandomViews) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    using enum ElementType;
    const std::array types{kUInt8, kFloat16, kFloat32, kInt64, kComplex128};
    const ElementType type = types.at(seed % types.size());
    Shape sizes(between(random, 0, 5));
    for (std::int64_t& size : sizes) size = random() % 20 == 0 ? 0 : between(random, 1, 4);
    const Array source = random_array(random, sizes, type);

    // The target is a window in a larger array, whose other elements must stay as they are.
    Shape outer = sizes;
    for (std::int64_t& size : outer) size += between(random, 0, 1);
    const Array actual = Array::zeros(outer, type);
    const Array expected = Array::zeros(outer, type);
    const auto window_in = [&sizes](Array whole) {
      std::fill_n(whole.data, whole.nbytes(), '\xff');
      whole.sizes = sizes;
      return whole;
    };
    copy_slowly(window_in(expected), source);
    CopyPlan plan;
    plan.add(window_in(actual), source);
    plan.run();
    ASSERT_EQ(bytes_in(actual), bytes_in(expected)) << "seed " << seed;
  }
}

TEST(CopyPlan, FollowsNegativeStrides) {
  Array reversed = counting_array({2, 3});
  reversed.data += 2 * reversed.strides[1];
  reversed.strides[1] *= -1;
  EXPECT_THAT(reversed.to_vector<std::int64_t>(), ElementsAre(2, 1, 0, 5, 4, 3));
}

TEST(CopyPlan, MergesContiguousDims) {
  const Array source = counting_array({2, 1, 3, 4});
  const Array target = source.clone();
  CopyPlan plan;
  plan.add(target, source);
  plan.add(target.narrow(0, 0, 0), source.narrow(0, 0, 0));
  ASSERT_EQ(plan.copies().size(), 1U);
  EXPECT_EQ(plan.copies()[0].run, 24 * 8);
  EXPECT_TRUE(plan.copies()[0].dims.empty());
}

TEST(CopyPlan, SharesALargeCopyAmongThreads) {
  const FakeFramework::Installed framework;
  constexpr std::int64_t kSide = 1001;
  const Array large = counting_array({2, kSide, kSide});
  for (const Array& source : {large, transposed(large, 1, 2), transposed(large, 0, 1)}) {
    const Array copy = source.clone();
    const std::int64_t* element = copy.elements<std::int64_t>().data();
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; i < source.sizes[0]; ++i) {
      for (std::int64_t j = 0; j < source.sizes[1]; ++j) {
        // Each element of `large` is its own offset.
        const std::int64_t first = (i * source.strides[0] + j * source.strides[1]) / 8;
        const std::int64_t step = source.strides[2] / 8;
        for (std::int64_t k = 0; k < kSide; ++k) wrong += *element++ != first + k * step;
      }
    }
    EXPECT_EQ(wrong, 0);
  }
}

}  // namespace
}  // namespace oxcart::test
