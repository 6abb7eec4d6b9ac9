// Structures, values, arrays and the copy plans that move them.

#include <ATen/Parallel.h>

#include <cmath>

#include "oxcart/batching/collation.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/tree/torch_bridge.h"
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

TEST(Array, ResolvesLazyViews) {
  const at::Tensor z = counting({3}).to(c10::kComplexFloat).mul(c10::complex<double>(1, 2));
  EXPECT_TRUE(same(tensor(z.conj()), tensor(z.conj_physical())));
  EXPECT_TRUE(same(tensor(z._neg_view()), tensor(z.neg())));
}

TEST(Array, SharesOnlyMemoryThatItKeepsAlive) {
  const at::Tensor tail = counting({4, 2}).narrow(0, 1, 3);
  const Array array = array_of(tail);
  EXPECT_EQ(tensor_of(array).data_ptr(), tail.data_ptr());
  EXPECT_NE(tensor_of(array.narrow(0, 0, 3)).data_ptr(), tail.data_ptr());
}

TEST(Array, RefusesATensorWhoseStorageWasShrunk) {
  const at::Tensor shrunk = counting({4});
  shrunk.storage().set_nbytes(31);
  EXPECT_THAT(thrown<EncodeError>([&] { array_of(shrunk); }), HasSubstr("shrunk"));
}

TEST(CopyPlan, AgreesWithTorchOnRandomViews) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    const std::array dtypes{c10::kByte, c10::kHalf, c10::kFloat, c10::kLong, c10::kComplexDouble};
    const c10::ScalarType dtype = dtypes.at(seed % dtypes.size());
    Shape sizes(between(random, 0, 5));
    for (std::int64_t& size : sizes) size = random() % 20 == 0 ? 0 : between(random, 1, 4);
    const at::Tensor source = random_view(random, sizes, dtype);

    // The target is a window in a larger tensor, whose other elements must stay as they are.
    Shape outer = sizes;
    for (std::int64_t& size : outer) size += between(random, 0, 1);
    const at::Tensor actual = counting(outer).neg().to(dtype);
    const at::Tensor expected = actual.clone();
    expected.as_strided(sizes, expected.strides()).copy_(source);
    CopyPlan plan;
    plan.add(array_of(actual.as_strided(sizes, actual.strides())), array_of(source));
    plan.run();
    ASSERT_TRUE(actual.equal(expected)) << "seed " << seed;
  }
}

TEST(CopyPlan, FollowsNegativeStrides) {
  const at::Tensor source = counting({3, 4});
  Array reversed = array_of(source);
  reversed.data += 3 * reversed.strides[1];
  reversed.strides[1] *= -1;
  EXPECT_TRUE(source.flip(1).equal(tensor_of(reversed)));
}

TEST(CopyPlan, MergesContiguousDims) {
  const Array source = array_of(counting({2, 1, 3, 4}));
  const Array target = source.clone();
  CopyPlan plan;
  plan.add(target, source);
  plan.add(target.narrow(0, 0, 0), source.narrow(0, 0, 0));
  ASSERT_EQ(plan.copies().size(), 1U);
  EXPECT_EQ(plan.copies()[0].run, 24 * 8);
  EXPECT_TRUE(plan.copies()[0].dims.empty());
}

TEST(CopyPlan, SharesALargeCopyAmongThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  const at::Tensor large = counting({2, 1001, 1001});
  for (const at::Tensor& source : {large, large.transpose(1, 2), large.transpose(0, 1)}) {
    EXPECT_TRUE(source.equal(tensor_of(array_of(source).clone())));
  }
  at::set_num_threads(threads);
}

}  // namespace
}  // namespace oxcart::test
