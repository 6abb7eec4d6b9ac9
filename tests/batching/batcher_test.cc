// Joining items into batches, the memory that holds them, and dealing a result out again.

#include "oxcart/batching/batcher.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/stack.h>

#include <thread>

#include "oxcart/batching/batch_builder.h"
#include "oxcart/batching/splitter.h"
#include "oxcart/tree/torch_bridge.h"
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

void compare_with_torch(unsigned seed, JoinMode mode, bool sparse) {
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  const bool stacks = mode == JoinMode::kStack;
  Shape sizes(between(random, stacks && !sparse ? 0 : 1, 3));
  for (std::int64_t& size : sizes) size = between(random, seed % 10 == 0 ? 0 : 1, 3);
  const std::int64_t rank = std::ssize(sizes) + (stacks ? 1 : 0);
  BatcherOptions options = of_size(between(random, 1, 5));
  const std::int64_t dim = options.dim = between(random, -rank, rank - 1);
  const std::int64_t sparse_dims = sparse ? between(random, 1, std::ssize(sizes)) : 0;

  Batcher batcher(options);
  std::vector<at::Tensor> items;
  for (int i = 0; i < 7; ++i) {
    if (!stacks) sizes[(dim + rank) % rank] = between(random, i == 0 ? 1 : 0, 9);
    items.push_back(random_view(random, sizes, seed % 2 == 0 ? c10::kByte : c10::kFloat));
    batcher.add(tensor(sparse ? items.back().to_sparse(sparse_dims) : items.back()), mode);
  }
  batcher.flush();
  const at::Tensor all = stacks ? at::stack(items, dim) : at::cat(items, dim);
  for (const at::Tensor& expected : all.split(options.size, dim)) {
    const at::Tensor batch = tensor_at(next(batcher));
    ASSERT_EQ(batch.is_sparse(), sparse);
    ASSERT_TRUE(batch.to_dense().equal(expected));
  }
  EXPECT_TRUE(batcher.empty());
}

TEST(Batcher, LongRowsOfAnyLengthLandInALargeTimeMajorBatch) {
  constexpr std::int64_t kSteps = 129;
  for (const std::int64_t row_bytes : {4096, 4097, 5183}) {
    BatcherOptions options = of_size(16);
    options.dim = 1;
    Batcher batcher(options);
    std::vector<at::Tensor> items;
    for (std::int64_t i = 0; i < options.size; ++i) {
      items.push_back(at::randint(256, {kSteps, row_bytes}, c10::kByte));
      batcher.add(tensor(items.back()), JoinMode::kStack);
    }
    EXPECT_TRUE(tensor_at(next(batcher)).equal(at::stack(items, 1))) << row_bytes;
  }
}

TEST(Batcher, StackAgreesWithTorch) {
  for (unsigned seed = 0; seed < 400; ++seed)
    compare_with_torch(seed, JoinMode::kStack, seed >= 300);
}

TEST(Batcher, CatAgreesWithTorch) {
  for (unsigned seed = 0; seed < 400; ++seed) compare_with_torch(seed, JoinMode::kCat, seed >= 300);
}

TEST(Batcher, PairsLeavesByKey) {
  BatcherOptions options = of_size(2, ValueMode::kEach);
  options.values.by_path = {{"id", ValueMode::kStack}};
  Batcher batcher(options);
  batcher.stack(dict({{"x", tensor(counting({2}))}, {"id", number(7)}, {"tag", text("a")}}));
  batcher.stack(dict({{"tag", number(1)}, {"id", number(8)}, {"x", tensor(counting({2}, 2))}}));
  EXPECT_TRUE(same(next(batcher), dict({{"x", tensor(counting({2, 2}))},
                                        {"id", tensor(counting({2}, 7))},
                                        {"tag", each({text("a"), number(1)})}})));
}

TEST(Batcher, AMisfitLeavesTheBatchAsItWas) {
  const auto item = [](const at::Tensor& x, std::int64_t k = 1) {
    return dict({{"x", tensor(x)}, {"k", number(k)}});
  };
  Batcher batcher(of_size(2));
  const auto refusal = [&](const Tree& misfit, JoinMode mode = JoinMode::kStack) {
    return thrown<BatchError>([&] { batcher.add(misfit, mode); });
  };
  batcher.stack(item(counting({3})));
  EXPECT_THAT(refusal(item(counting({4}))),
              HasSubstr("item 1 does not fit the batch at 'x': expected int64 of shape (3,), but "
                        "got int64 of shape (4,)"));
  EXPECT_THAT(refusal(item(counting({3}).to(c10::kInt))), HasSubstr("int32"));
  EXPECT_THAT(refusal(item(counting({3}).to_sparse())), HasSubstr("got sparse"));
  EXPECT_THAT(refusal(item(counting({3}), 2)), HasSubstr("'k': expected 1"));
  EXPECT_THAT(refusal(number(1)), HasSubstr("structure"));
  EXPECT_THAT(refusal(item(counting({3})), JoinMode::kCat), HasSubstr("flush it first"));
  EXPECT_THROW(batcher.stack(Tree{}), std::invalid_argument);
  batcher.stack(item(counting({3}, 3)));
  EXPECT_TRUE(same(next(batcher), item(counting({2, 3}))));
}

TEST(Batcher, NamesTheLeafThatNoBatchCanHold) {
  for (const int bits : {55, 62}) {  // Beyond the address space, and beyond 64 bits.
    Batcher huge(of_size(std::int64_t{1} << bits));
    EXPECT_THAT(thrown<BatchError>([&] { huge.stack(dict({{"x", tensor(counting({4}))}})); }),
                HasSubstr("at 'x'"));
  }
  Batcher numbers(of_size(2, ValueMode::kStack));
  const Tree big = dict({{"id", leaf(Value(BigInt{std::string(9, '\1')}))}});
  EXPECT_THAT(thrown<BatchError>([&] { numbers.stack(big); }),
              AllOf(HasSubstr("'id'"), HasSubstr("64 bits")));
}

TEST(Batcher, RefusesEndlessRowsWithoutData) {
  Batcher batcher(of_size(4));
  const Tree endless = tensor(counting({std::int64_t{1} << 39, 0}));
  EXPECT_THAT(thrown<BatchError>([&] { batcher.cat(endless); }), HasSubstr("too many"));
  batcher.cat(tensor(counting({8, 0})));
  EXPECT_EQ(batcher.size(), 2U);
}

TEST(Batcher, ChecksItsCapacityOnEntryOnly) {
  BatcherOptions options = of_size(2);
  options.capacity = 1;
  Batcher batcher(options);
  int announced = 0;
  batcher.when_ready([&] { ++announced; });
  EXPECT_EQ(announced, 0);
  EXPECT_TRUE(batcher.add(tensor(counting({4})), JoinMode::kCat, kAtOnce));
  EXPECT_EQ(announced, 1);
  next(batcher);
  EXPECT_FALSE(batcher.add(tensor(counting({1})), JoinMode::kCat, kAtOnce));
  batcher.when_ready([&] { ++announced; });
  EXPECT_EQ(announced, 2);
  batcher.close();
  EXPECT_EQ(announced, 2);
  EXPECT_THAT(thrown<BatchError>([&] { batcher.cat(tensor(counting({1}))); }), HasSubstr("closed"));
  EXPECT_TRUE(same(next(batcher), tensor(counting({2}, 2))));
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
      for (const at::Tensor& part : counting({300}, 300 * i).split(3)) batcher.cat(tensor(part));
    });
  }
  std::vector<at::Tensor> batches(240);
  for (at::Tensor& batch : batches) batch = tensor_at(batcher.get().value());
  EXPECT_TRUE(at::cat(batches).msort().equal(counting({1200})));
}

TEST(BatchBuilder, FillersRepeatTheLastRow) {
  const Tree item = list({tensor(counting({2})), tensor(counting({2}).to_sparse()), text("a")});
  BufferPool pool;
  BatchBuilder builder(item, {JoinMode::kCat, 0}, std::vector(3, LeafRule{ValueMode::kEach}), 4,
                       pool);
  CopyPlan plan;
  builder.append(item, 0, 2, plan);
  plan.run();
  builder.fill(plan);
  plan.run();
  const Tree batch = builder.finish();
  const at::Tensor expected = counting({4}).clamp_max(1);
  EXPECT_TRUE(tensor_at(batch, 0).equal(expected));
  EXPECT_TRUE(tensor_at(batch, 1).to_dense().equal(expected));
  EXPECT_EQ(batch.leaves.size(), 3U);
}

TEST(Fingerprint, TellsApartOnlyWhatCannotShareABatch) {
  const auto print = [](const Tree& item, JoinMode mode, ValueMode values = ValueMode::kMatch) {
    return fingerprint(item, {mode, 0}, std::vector(item.leaves.size(), LeafRule{values})).whole;
  };
  const Tree x = tensor(counting({2, 3}));
  const JoinMode cat = JoinMode::kCat;
  const JoinMode stack = JoinMode::kStack;
  EXPECT_EQ(print(x, cat), print(tensor(counting({5, 3})), cat));
  EXPECT_NE(print(x, stack), print(tensor(counting({5, 3})), stack));
  EXPECT_NE(print(x, cat), print(tensor(counting({2, 4})), cat));
  EXPECT_NE(print(x, cat), print(tensor(counting({2, 3}).to(c10::kDouble)), cat));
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
    batcher.stack(tensor(counting({1 << 14}, start)));
    return tensor_at(next(batcher));
  };
  at::Tensor view = batch_from(0)[0];
  const void* first = view.data_ptr();
  EXPECT_NE(batch_from(1).data_ptr(), first);
  EXPECT_TRUE(view.equal(counting({1 << 14})));
  view.reset();
  EXPECT_EQ(batch_from(2).data_ptr(), first);
}

TEST(BufferPool, ABatchOutlivesItsPoolAndCanGrow) {
  at::Tensor batch;
  {
    Batcher batcher(of_size(1 << 14));
    batcher.cat(tensor(counting({1 << 14})));
    batch = tensor_at(next(batcher));
  }
  EXPECT_TRUE(batch.resize_({1 << 16}).narrow(0, 0, 1 << 14).equal(counting({1 << 14})));
}

TEST(Splitter, DealsOutRowsAndEachItems) {
  const Tree result = list({tensor(counting({3, 2})), text("all"),
                            each({number(0), dict({{"own", tensor(counting({9}))}})})});
  const Share share = Splitter(result, JoinMode::kCat, 3, 2).share(1, 1, 2);
  EXPECT_TRUE(same(share.tree, list({tensor(counting({2, 2}, 2)), text("all"),
                                     dict({{"own", tensor(counting({9}))}})})));
  EXPECT_EQ(share.failure(), nullptr);
}

TEST(Splitter, DropsTheStackedDim) {
  const at::Tensor rows = counting({3, 2});
  const Tree result = list({tensor(rows), tensor(rows.to_sparse())});
  const Tree share = Splitter(result, JoinMode::kStack, 3, 3).share(2, 2, 1).tree;
  EXPECT_TRUE(tensor_at(share, 0).equal(rows[2]));
  EXPECT_TRUE(tensor_at(share, 1).to_dense().equal(rows[2]));
}

TEST(Splitter, DealsAFailureToOneCall) {
  const Tree result = each({number(0), leaf(Value(Failure{"ValueError", "odd", ""}))});
  const Splitter splitter(result, JoinMode::kStack, 2, 2);
  EXPECT_EQ(splitter.share(0, 0, 1).failure(), nullptr);
  EXPECT_NE(splitter.share(1, 1, 1).failure(), nullptr);
}

TEST(Splitter, NamesWhatCannotBeSplit) {
  for (const Tree& odd : {tensor(counting({3})), tensor(counting({})), each({number(0)})}) {
    const Tree result = dict({{"good", tensor(counting({2}))}, {"odd", odd}});
    EXPECT_THAT(thrown<BatchError>([&] { return Splitter(result, JoinMode::kStack, 2, 2); }),
                HasSubstr("result at 'odd'"));
  }
}

TEST(Splitter, SharesAreJoinedAgain) {
  const auto share = [](std::int64_t start, std::int64_t rows, std::int64_t plain,
                        std::int64_t dealt) {
    return Share{list({tensor(counting({rows}, start)), number(plain), number(dealt)}),
                 {Dealt::kByRows, Dealt::kByRows, Dealt::kFromEach}};
  };
  const std::vector shares{share(0, 2, 1, 7), share(2, 3, 1, 7)};
  EXPECT_TRUE(same(rejoin(shares, 5), list({tensor(counting({5})), number(1), number(7)})));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(shares, 4); }), HasSubstr("more rows"));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(shares, 6); }), HasSubstr("fewer rows"));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(std::vector{shares[0], share(2, 3, 2, 7)}, 5); }),
              HasSubstr("at '1'"));
  EXPECT_THAT(thrown<BatchError>([&] { rejoin(std::vector{shares[0], share(2, 3, 1, 8)}, 5); }),
              HasSubstr("at '2'"));
}

}  // namespace
}  // namespace oxcart::test
