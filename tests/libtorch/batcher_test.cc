// Holds the core's joins and cuts, dense and sparse, to what libtorch does.

#include "oxcart/batching/batcher.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "oxcart/batching/splitter.h"
#include "tensors.h"

namespace oxcart::test {
namespace {

void compare_with_torch(unsigned seed, JoinMode mode, bool sparse) {
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  const bool stacks = mode == JoinMode::kStack;
  Shape sizes(between(random, stacks && !sparse ? 0 : 1, 3));
  for (std::int64_t& size : sizes) size = between(random, seed % 10 == 0 ? 0 : 1, 3);
  const std::int64_t rank = std::ssize(sizes) + (stacks ? 1 : 0);
  BatcherOptions options{.size = between(random, 1, 5)};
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
    const at::Tensor batch = tensor_at(batcher.get({}).value());
    ASSERT_EQ(batch.is_sparse(), sparse);
    ASSERT_TRUE(batch.to_dense().equal(expected));
  }
  EXPECT_TRUE(batcher.empty());
}

TEST(Batcher, StackAgreesWithTorch) {
  for (unsigned seed = 0; seed < 400; ++seed)
    compare_with_torch(seed, JoinMode::kStack, seed >= 300);
}

TEST(Batcher, CatAgreesWithTorch) {
  for (unsigned seed = 0; seed < 400; ++seed) compare_with_torch(seed, JoinMode::kCat, seed >= 300);
}

TEST(Splitter, CutsSparseTensorsAsTorchDoes) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Shape sizes(between(random, 1, 3));
    for (std::int64_t& size : sizes) size = between(random, 2, 4);
    const at::Tensor dense = random_view(random, sizes, c10::kFloat).remainder(3);
    const at::Tensor once = dense.to_sparse(between(random, 1, std::ssize(sizes)));
    const at::Tensor twice = at::_sparse_coo_tensor_unsafe(
        once._indices().repeat({1, 2}), at::cat({once._values(), once._values()}), sizes);
    const Tree result = tensor(twice);
    const at::Tensor row =
        tensor_at(Splitter(result, JoinMode::kStack, sizes[0], sizes[0]).share(1, 1, 1).tree);
    EXPECT_EQ(row.is_sparse(), twice.select(0, 1).is_sparse());
    EXPECT_TRUE(row.to_dense().equal(dense[1].mul(2)));
    const Share rest = Splitter(result, JoinMode::kCat, sizes[0], 2).share(1, 1, sizes[0] - 1);
    EXPECT_TRUE(tensor_at(rest.tree).to_dense().equal(dense.slice(0, 1).mul(2)));
  }
}

TEST(BufferPool, ABatchOutlivesItsPoolAndCanGrow) {
  at::Tensor batch;
  {
    Batcher batcher({.size = 1 << 14});
    batcher.cat(tensor(counting({1 << 14})));
    batch = tensor_at(batcher.get().value());
  }
  EXPECT_TRUE(batch.resize_({1 << 16}).narrow(0, 0, 1 << 14).equal(counting({1 << 14})));
}

}  // namespace
}  // namespace oxcart::test
