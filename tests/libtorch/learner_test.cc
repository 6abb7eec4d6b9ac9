// An accumulator over tensors, as a C++ program uses it, and the core's arithmetic beside torch's.

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <vector>

#include "../runtime/groups.h"
#include "accumulator/weighted_mean.h"
#include "groups/collectives/arithmetic.h"
#include "oxcart/accumulator.h"
#include "oxcart/tensor_arithmetic.h"
#include "tensors.h"

namespace oxcart::test {
namespace {

struct Descent final : Learner {
  explicit Descent(double start)
      : weights(at::full({2, 3}, start).t().set_requires_grad(true)), seen(at::full({1}, 0.0)) {}

  NamedParameters parameters() override { return {{"weights", weights}}; }
  NamedParameters buffers() override { return {{"seen", seen}}; }
  Tree outline() override { return to_tree("six weights"); }
  Tree state() override { return to_tree(weights); }
  void load(const Tree& state) override { weights.copy_(from_tree<at::Tensor>(state)); }
  void apply() override {
    EXPECT_FALSE(c10::GradMode::is_enabled() || c10::InferenceMode::is_enabled());
    last_gradient = weights.grad();
    weights.sub_(weights.grad());
  }

  at::Tensor weights;
  at::Tensor seen;
  at::Tensor last_gradient;
};

class Learners : public WithBroker {
 protected:
  // The first member has 1 sample and the second 3. Both must end with the same weights.
  std::shared_ptr<Descent> train(const std::array<at::Tensor, 2>& gradients,
                                 const AccumulatorOptions& options = {}) {
    const std::vector<Group> groups = found({{}, {}});
    const auto learners = in_threads(2, [&](std::size_t rank) {
      const auto learner = std::make_shared<Descent>(rank == 0 ? 10 : 20);
      Accumulator accumulator(groups[rank], learner, options);
      accumulator.step(0);
      learner->weights.mutable_grad() = gradients.at(rank);
      learner->seen.fill_(rank == 0 ? 4 : 8);
      const auto version = learner->seen._version();
      const c10::InferenceMode inference;
      EXPECT_TRUE(accumulator.step(rank == 0 ? 1 : 3));
      EXPECT_FALSE(learner->weights.grad().defined());
      EXPECT_EQ(learner->seen.item<double>(), 7);
      EXPECT_GT(learner->seen._version(), version);
      return learner;
    });
    EXPECT_TRUE(learners[0]->weights.equal(learners[1]->weights));
    return learners[0];
  }
};

TEST_F(Learners, TakeTheOldestsWeightsAndApplyTheWeightedMean) {
  const auto learner = train({at::full({3, 2}, 1.0), at::full({2, 3}, 5.0).t()});
  EXPECT_TRUE(learner->weights.equal(at::full({3, 2}, 6.0)));
  EXPECT_EQ(learner->last_gradient.strides(), learner->weights.strides());
}

TEST_F(Learners, KeepAGradientSparseOnlyIfTheyAreToldTo) {
  const at::Tensor rows = at::tensor({4.0F, 0.0F, 8.0F}).view({3, 1}).expand({3, 2});
  for (const bool is_sparse : {false, true}) {
    AccumulatorOptions options;
    if (is_sparse) options.sparse = {"weights"};
    const auto learner = train({rows.to_sparse(1), rows.mul(5)}, options);
    EXPECT_EQ(learner->last_gradient.is_sparse(), is_sparse);
    EXPECT_TRUE(learner->last_gradient.to_dense().equal(rows.mul(4)));
  }
}

// A member of an earlier release computes these with torch, and must get the same bits.
TEST(CoreArithmetic, DividesAndNarrowsAsTorchDoes) {
  for (const auto type : {at::kFloat, at::kDouble, at::kComplexFloat, at::kComplexDouble}) {
    for (const std::int64_t samples : {3, 49, (1 << 24) + 1}) {
      const at::Tensor sum = at::randn({1001}, type);
      const Array mean = array_of(sum.clone());
      divide({&mean, 1}, static_cast<double>(samples));
      EXPECT_TRUE(same_leaf(mean, array_of(sum.div(samples)))) << type << " by " << samples;
    }
  }
  const at::Tensor wide = at::randn({10'001}).mul(8).exp();
  for (const auto type : {at::kHalf, at::kBFloat16}) {
    EXPECT_TRUE(same_leaf(as_type(array_of(wide), dtype_of(type).scalar), array_of(wide.to(type))));
  }
}

TEST(CoreArithmetic, WeighsBuffersAsTorchDoes) {
  for (const auto type : {at::kDouble, at::kComplexDouble}) {
    const at::Tensor ours = at::randn({1001}, type);
    const at::Tensor theirs = at::where(at::randn({1001}).gt(0), ours, ours.mul(3));
    WeightedMean mean{3, array_of(ours)};
    ASSERT_TRUE(mean.add({46, array_of(theirs)}));
    const at::Tensor sum = ours.mul(3).add(theirs.mul(46));
    EXPECT_TRUE(same_leaf(*mean.value, array_of(at::where(ours.eq(theirs), ours, sum.div(49)))));
  }
}

// The core gives it arrays on a GPU, but its code is the same for those on the host.
TEST(LibtorchArithmetic, WritesIntoItsTargets) {
  TensorArithmetic& arithmetic = TensorArithmetic::get();
  const Array target = Array::zeros<float>({2});
  const Array halves = array_of(at::tensor({60'000.0F, 2.0F}).to(at::kHalf));
  arithmetic.assign(target, halves, 1);
  EXPECT_THAT(target.to_vector<float>(), testing::ElementsAre(60'000, 2));
  arithmetic.assign(target, halves, 3);
  arithmetic.add(target, halves, 5);
  arithmetic.divide(target, 4);
  EXPECT_THAT(target.to_vector<float>(), testing::ElementsAre(120'000, 4));

  const Array large = Array::of<float>({3e38F, 3e38F});
  EXPECT_TRUE(arithmetic.are_finite(std::array{target, large}));
  EXPECT_FALSE(arithmetic.are_finite(std::array{target, array_of(tensor_of(large).mul(2))}));
  EXPECT_TRUE(arithmetic.are_equal(Array::of<std::uint8_t>({1}), Array::of<std::uint8_t>({1})));
  EXPECT_FALSE(arithmetic.are_equal(Array::of<std::uint8_t>({1}), Array::of<std::uint8_t>({2})));
}

}  // namespace
}  // namespace oxcart::test
