// Joining items into batches, the memory that holds them, and dealing a result out again.

#include "oxcart/batching/batcher.h"

#include <algorithm>
#include <thread>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/splitter.h"
#include "sparse_arrays.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr Batcher::TimePoint kAtOnce{};

BatcherOptions of_size(std::int64_t size, ValueMode values = ValueMode::kMatch) {
  BatcherOptions options;
  options.size = size;
  options.values.fallback = values;
  return options;
}

Tree next(Batcher& batcher) { return batcher.get(kAtOnce).value(); }

TEST(Batcher, LongRowsOfAnyLengthLandInALargeTimeMajorBatch) {
  constexpr std::int64_t kSteps = 129;
  for (const std::int64_t row_bytes : {4096, 4097, 5183}) {
    BatcherOptions options = of_size(16);
    options.dim = 1;
    Batcher batcher(options);
    std::mt19937 random(row_bytes);
    const Array bytes =
        random_array(random, {(kSteps + options.size) * row_bytes}, ElementType::kUInt8).clone();
    const auto item = [&](std::int64_t i) {
      return Array::over(bytes.kind, bytes.dtype, {kSteps, row_bytes}, bytes.data + i * row_bytes);
    };
    for (std::int64_t i = 0; i < options.size; ++i) batcher.stack(leaf(item(i)));
    const Tree batch = next(batcher);
    for (std::int64_t i = 0; i < options.size; ++i) {
      EXPECT_TRUE(same_leaf(array_at(batch).select(1, i), item(i))) << row_bytes;
    }
  }
}

// Every row of every item must come out once, in order.
void check_rows_of_random_items(unsigned seed, JoinMode mode, bool sparse) {
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  const bool stacks = mode == JoinMode::kStack;
  Shape sizes(between(random, stacks ? 0 : 1, 3));
  for (std::int64_t& size : sizes) size = between(random, seed % 10 == 0 ? 0 : 1, 3);
  BatcherOptions options = of_size(between(random, 1, 5));
  const std::int64_t dim = options.dim = between(random, 0, std::ssize(sizes) - (stacks ? 0 : 1));
  const std::int64_t sparse_dims = between(random, 0, std::ssize(sizes));

  Batcher batcher(options);
  std::vector<Array> rows;
  for (int i = 0; i < 7; ++i) {
    if (!stacks) sizes[dim] = between(random, i == 0 ? 1 : 0, 9);
    const Array item = random_array(random, sizes, ElementType::kUInt8);
    batcher.add(sparse ? leaf(to_coo(item, sparse_dims)) : leaf(item), mode);
    for (std::int64_t row = 0; row < (stacks ? 1 : sizes[dim]); ++row) {
      rows.push_back(stacks ? item : item.select(dim, row).clone());
    }
  }
  batcher.close();
  std::size_t seen = 0;
  while (const std::optional<Tree> batch = batcher.get()) {
    const Array dense = sparse ? to_dense(batch->leaves[0]) : array_at(*batch);
    for (std::int64_t row = 0; row < dense.sizes[dim]; ++row) {
      ASSERT_TRUE(same_leaf(dense.select(dim, row), rows.at(seen++)));
    }
  }
  EXPECT_EQ(seen, rows.size());
}

TEST(Batcher, JoinsDenseAndSparseItemsOnAnyDim) {
  for (unsigned seed = 0; seed < 600; ++seed) {
    check_rows_of_random_items(seed, seed % 2 == 0 ? JoinMode::kStack : JoinMode::kCat,
                               seed >= 300);
  }
}

TEST(Batcher, RefusesASparseItemWhosePartsDoNotFit) {
  const Array indices = Array::of<std::int64_t>({0, 2}, {1, 2});
  const Array values = counting_array({2});
  const auto refusal = [](Shape sizes, std::vector<Array> parts) {
    const Tree item = leaf(Composite{.sizes = std::move(sizes), .parts = std::move(parts)});
    return thrown<BatchError>([&] { Batcher(of_size(2)).stack(item); });
  };
  EXPECT_EQ(refusal({3}, {indices, values}), "nothing was thrown");
  EXPECT_THAT(refusal({2}, {indices, values}), HasSubstr("size 2, and the index 2"));
  EXPECT_THAT(refusal({3}, {counting_array({1, 2}, -1), values}), HasSubstr("the index -1"));
  EXPECT_THAT(refusal({3}, {}), HasSubstr("indices and values"));
  EXPECT_THAT(refusal({3}, {values, values}), HasSubstr("matrix of int64"));
  EXPECT_THAT(refusal({3}, {counting_array<int>({1, 2}), values}), HasSubstr("matrix of int64"));
  EXPECT_THAT(refusal({3}, {indices, counting_array({})}), HasSubstr("a value for each"));
  EXPECT_THAT(refusal({3}, {indices, counting_array({3})}), HasSubstr("a value for each"));
  EXPECT_THAT(refusal({}, {indices, values}), HasSubstr("its dims"));
  EXPECT_THAT(refusal({3, 5}, {indices, counting_array({2, 4})}), HasSubstr("its dims"));
}

TEST(Batcher, PairsLeavesByKey) {
  BatcherOptions options = of_size(2, ValueMode::kEach);
  options.values.by_path = {{"id", ValueMode::kStack}};
  Batcher batcher(options);
  batcher.stack(dict({{"x", leaf(counting_array({2}))}, {"id", number(7)}, {"tag", text("a")}}));
  batcher.stack(dict({{"tag", number(1)}, {"id", number(8)}, {"x", leaf(counting_array({2}, 2))}}));
  EXPECT_TRUE(same(next(batcher), dict({{"x", leaf(counting_array({2, 2}))},
                                        {"id", leaf(counting_array({2}, 7))},
                                        {"tag", each({text("a"), number(1)})}})));
}

TEST(Batcher, AMisfitLeavesTheBatchAsItWas) {
  const auto item = [](const Leaf& x, std::int64_t k = 1) {
    return dict({{"x", leaf(x)}, {"k", number(k)}});
  };
  Batcher batcher(of_size(2));
  const auto refusal = [&](const Tree& misfit, JoinMode mode = JoinMode::kStack) {
    return thrown<BatchError>([&] { batcher.add(misfit, mode); });
  };
  batcher.stack(item(counting_array({3})));
  EXPECT_THAT(refusal(item(counting_array({4}))),
              HasSubstr("item 1 does not fit the batch at 'x': expected int64 of shape (3,), but "
                        "got int64 of shape (4,)"));
  EXPECT_THAT(refusal(item(counting_array<int>({3}))), HasSubstr("int32"));
  EXPECT_THAT(refusal(item(to_coo(counting_array({3})))), HasSubstr("got sparse"));
  EXPECT_THAT(refusal(item(counting_array({3}), 2)), HasSubstr("'k': expected 1"));
  EXPECT_THAT(refusal(number(1)), HasSubstr("structure"));
  EXPECT_THAT(refusal(item(counting_array({3})), JoinMode::kCat), HasSubstr("flush it first"));
  EXPECT_THROW(batcher.stack(Tree{}), std::invalid_argument);
  batcher.stack(item(counting_array({3}, 3)));
  EXPECT_TRUE(same(next(batcher), item(counting_array({2, 3}))));
}

TEST(Batcher, NamesTheLeafThatNoBatchCanHold) {
  for (const int bits : {55, 62}) {  // Beyond the address space, and beyond 64 bits.
    Batcher huge(of_size(std::int64_t{1} << bits));
    EXPECT_THAT(thrown<BatchError>([&] { huge.stack(dict({{"x", leaf(counting_array({4}))}})); }),
                HasSubstr("at 'x'"));
  }
  Batcher numbers(of_size(2, ValueMode::kStack));
  const Tree big = dict({{"id", leaf(Value(BigInt{std::string(9, '\1')}))}});
  EXPECT_THAT(thrown<BatchError>([&] { numbers.stack(big); }),
              AllOf(HasSubstr("'id'"), HasSubstr("64 bits")));
}

TEST(Batcher, RefusesEndlessRowsWithoutData) {
  Batcher batcher(of_size(4));
  const Tree endless = leaf(counting_array({std::int64_t{1} << 39, 0}));
  EXPECT_THAT(thrown<BatchError>([&] { batcher.cat(endless); }), HasSubstr("too many"));
  batcher.cat(leaf(counting_array({8, 0})));
  EXPECT_EQ(batcher.size(), 2U);
}

TEST(Batcher, ChecksItsCapacityOnEntryOnly) {
  BatcherOptions options = of_size(2);
  options.capacity = 1;
  Batcher batcher(options);
  int announced = 0;
  batcher.when_ready([&] { ++announced; });
  EXPECT_EQ(announced, 0);
  EXPECT_TRUE(batcher.add(leaf(counting_array({4})), JoinMode::kCat, kAtOnce));
  EXPECT_EQ(announced, 1);
  next(batcher);
  EXPECT_FALSE(batcher.add(leaf(counting_array({1})), JoinMode::kCat, kAtOnce));
  batcher.when_ready([&] { ++announced; });
  EXPECT_EQ(announced, 2);
  batcher.close();
  EXPECT_EQ(announced, 2);
  EXPECT_THAT(thrown<BatchError>([&] { batcher.cat(leaf(counting_array({1}))); }),
              HasSubstr("closed"));
  EXPECT_TRUE(same(next(batcher), leaf(counting_array({2}, 2))));
  EXPECT_TRUE(batcher.exhausted());
  EXPECT_FALSE(batcher.get());
}

TEST(Batcher, LetsGoOfACallbackThatIsRemoved) {
  Batcher batcher(of_size(1));
  const auto runs = std::make_shared<int>(0);
  batcher.remove_callback(batcher.when_ready([runs] { ++*runs; }));
  EXPECT_EQ(runs.use_count(), 1);
  batcher.close();
  EXPECT_EQ(*runs, 0);
}

TEST(Batcher, LosesNothingBetweenThreads) {
  BatcherOptions options = of_size(5);
  options.capacity = 2;
  Batcher batcher(options);
  std::vector<std::jthread> adders(4);
  for (std::int64_t i = 0; i < 4; ++i) {
    adders[i] = std::jthread([&batcher, i] {
      for (std::int64_t at = 0; at < 300; at += 3)
        batcher.cat(leaf(counting_array({3}, 300 * i + at)));
    });
  }
  std::vector<std::int64_t> rows;
  for (int i = 0; i < 240; ++i) {
    const Tree batch = batcher.get().value();
    std::ranges::copy(array_at(batch).elements<std::int64_t>(), std::back_inserter(rows));
  }
  std::ranges::sort(rows);
  EXPECT_EQ(rows, counting_array({1200}).to_vector<std::int64_t>());
}

TEST(BatchBuilder, FillersRepeatTheLastRow) {
  const Tree item = list({leaf(counting_array({2})), leaf(to_coo(counting_array({2}))), text("a")});
  BufferPool pool;
  BatchBuilder builder(item, {JoinMode::kCat, 0}, std::vector(3, LeafRule{ValueMode::kEach}), 4,
                       pool);
  CopyPlan plan;
  builder.append(item, 0, 2, plan);
  plan.run();
  builder.fill(plan);
  plan.run();
  const Tree batch = builder.finish();
  const Array expected = Array::of<std::int64_t>({0, 1, 1, 1});
  EXPECT_TRUE(same_leaf(batch.leaves[0], expected));
  EXPECT_TRUE(same_leaf(to_dense(batch.leaves[1]), expected));
  EXPECT_EQ(batch.leaves.size(), 3U);
}

TEST(Fingerprint, TellsApartOnlyWhatCannotShareABatch) {
  const auto print = [](const Tree& item, JoinMode mode, ValueMode values = ValueMode::kMatch) {
    return fingerprint(item, {mode, 0}, std::vector(item.leaves.size(), LeafRule{values})).whole;
  };
  const Tree x = leaf(counting_array({2, 3}));
  const JoinMode cat = JoinMode::kCat;
  const JoinMode stack = JoinMode::kStack;
  EXPECT_EQ(print(x, cat), print(leaf(counting_array({5, 3})), cat));
  EXPECT_NE(print(x, stack), print(leaf(counting_array({5, 3})), stack));
  EXPECT_NE(print(x, cat), print(leaf(counting_array({2, 4})), cat));
  EXPECT_NE(print(x, cat), print(leaf(counting_array<double>({2, 3})), cat));
  EXPECT_EQ(print(dict({{"a", x}, {"b", number(1)}}), cat),
            print(dict({{"b", number(1)}, {"a", x}}), cat));
  EXPECT_NE(print(number(1), stack), print(number(2), stack));
  EXPECT_EQ(print(number(1), stack, ValueMode::kStack), print(number(2), stack, ValueMode::kStack));
  EXPECT_NE(print(number(1), stack, ValueMode::kStack),
            print(leaf(Value(1.0)), stack, ValueMode::kStack));
}

TEST(BufferPool, ReusesABufferOnlyAfterItsLastReference) {
  Batcher batcher(of_size(1));
  const auto batch_from = [&](std::int64_t start) {
    batcher.stack(leaf(counting_array({1 << 14}, start)));
    return array_at(next(batcher));
  };
  Array held = batch_from(0);
  const char* const first = held.data;
  EXPECT_NE(batch_from(1).data, first);
  EXPECT_TRUE(same_leaf(held, counting_array({1, 1 << 14})));
  held = {};
  EXPECT_EQ(batch_from(2).data, first);
}

TEST(BufferPool, ABatchOutlivesItsPool) {
  Tree batch;
  {
    Batcher batcher(of_size(1 << 14));
    batcher.cat(leaf(counting_array({1 << 14})));
    batch = next(batcher);
  }
  EXPECT_TRUE(same(batch, leaf(counting_array({1 << 14}))));
}

TEST(Splitter, DealsOutRowsAndEachItems) {
  const Tree result = list({leaf(counting_array({3, 2})), text("all"),
                            each({number(0), dict({{"own", leaf(counting_array({9}))}})})});
  const Share share = Splitter(result, JoinMode::kCat, 3, 2).share(1, 1, 2);
  EXPECT_TRUE(same(share.tree, list({leaf(counting_array({2, 2}, 2)), text("all"),
                                     dict({{"own", leaf(counting_array({9}))}})})));
  EXPECT_EQ(share.failure(), nullptr);
}

TEST(Splitter, DropsTheStackedDim) {
  const Array rows = counting_array({3, 2});
  const Tree result = list({leaf(rows), leaf(to_coo(rows, 2))});
  const Tree share = Splitter(result, JoinMode::kStack, 3, 3).share(2, 2, 1).tree;
  EXPECT_TRUE(same_leaf(share.leaves[0], rows.select(0, 2)));
  EXPECT_TRUE(same_leaf(to_dense(share.leaves[1]), rows.select(0, 2)));
}

TEST(Splitter, ARowOfOneSparseDimIsTheSumOfItsEntries) {
  const Tree result = leaf(
      Composite{.sizes = {3, 2},
                .parts = {Array::of<std::int64_t>({2, 0, 2}, {1, 3}), counting_array({3, 2})}});
  const Splitter splitter(result, JoinMode::kStack, 3, 3);
  EXPECT_TRUE(same(splitter.share(0, 0, 1).tree, leaf(counting_array({2}, 2))));
  EXPECT_TRUE(same(splitter.share(1, 1, 1).tree, leaf(Array::zeros<std::int64_t>({2}))));
  EXPECT_TRUE(same(splitter.share(2, 2, 1).tree, leaf(Array::of<std::int64_t>({4, 6}))));
}

TEST(Splitter, DealsAFailureToOneCall) {
  const Tree result = each({number(0), leaf(Value(Failure{"ValueError", "odd", ""}))});
  const Splitter splitter(result, JoinMode::kStack, 2, 2);
  EXPECT_EQ(splitter.share(0, 0, 1).failure(), nullptr);
  EXPECT_NE(splitter.share(1, 1, 1).failure(), nullptr);
}

TEST(Splitter, NamesWhatCannotBeSplit) {
  for (const Tree& odd : {leaf(counting_array({3})), leaf(counting_array({})), each({number(0)})}) {
    const Tree result = dict({{"good", leaf(counting_array({2}))}, {"odd", odd}});
    EXPECT_THAT(thrown<BatchError>([&] { return Splitter(result, JoinMode::kStack, 2, 2); }),
                HasSubstr("result at 'odd'"));
  }
}

TEST(Splitter, SharesAreJoinedAgain) {
  const auto share = [](std::int64_t start, std::int64_t rows, std::int64_t plain,
                        std::int64_t dealt) {
    return Share{list({leaf(counting_array({rows}, start)), number(plain), number(dealt)}),
                 {Dealt::kByRows, Dealt::kByRows, Dealt::kFromEach}};
  };
  const std::vector shares{share(0, 2, 1, 7), share(2, 3, 1, 7)};
  EXPECT_TRUE(same(rejoin(shares, 5), list({leaf(counting_array({5})), number(1), number(7)})));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(shares, 4); }), HasSubstr("more rows"));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(shares, 6); }), HasSubstr("fewer rows"));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(std::vector{shares[0], share(2, 3, 2, 7)}, 5); }),
              HasSubstr("at '1'"));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(std::vector{shares[0], share(2, 3, 1, 8)}, 5); }),
              HasSubstr("at '2'"));
}

}  // namespace
}  // namespace oxcart::test
