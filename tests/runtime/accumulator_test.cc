// The accumulator with several members, and no framework.

#include "oxcart/accumulator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../batching/trees.h"
#include "accumulator/sparse_sum.h"
#include "fake_arithmetic.h"
#include "groups.h"
#include "oxcart/tree/detail/elements.h"

namespace oxcart::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Gradient descent at a rate of 1, on a table of three rows, and a running mean as its buffer.
struct TableLearner final : detail::ArrayLearner {
  Array rows_of(const std::vector<float>& values) const {
    return as_type(Array::of(values, {3, 1}), type).to(device);
  }
  std::vector<float> rows() const {
    return cast(table.to(kCpu), ElementType::kFloat32).to_vector<float>();
  }

  Tree outline() override { return text(table.dtype.name()); }
  Tree state() override { return list({leaf(table), leaf(running_mean)}); }
  void load(const Tree& state) override {
    table = array_at(state, 0).to(device);
    running_mean = array_at(state, 1).to(device);
  }
  void apply() override {
    if (std::exchange(fails_once, false)) throw std::runtime_error("the optimizer has failed");
    std::vector<float> values = rows();
    if (const auto* sparse = std::get_if<Composite>(&gradients.at("table"))) {
      const auto indices = sparse->parts[0].to_vector<std::int64_t>();
      const auto steps = sparse->parts[1].to_vector<float>();
      for (std::size_t i = 0; i < indices.size(); ++i) values.at(indices[i]) -= steps[i];
    } else {
      const Array& dense = std::get<Array>(gradients.at("table"));
      EXPECT_EQ(dense.dtype, table.dtype);
      EXPECT_EQ(dense.device, device);
      const auto steps = cast(dense.to(kCpu), ElementType::kFloat32).to_vector<float>();
      for (std::size_t i = 0; i < values.size(); ++i) values[i] -= steps[i];
    }
    table = rows_of(values);
  }

  std::vector<detail::Parameter> parameter_arrays() override { return {{"table", table}}; }
  detail::GradientsByName take_gradients(const std::set<std::string>& /*sparse*/) override {
    return std::exchange(gradients, {});
  }
  void set_gradients(const detail::GradientsByName& means) override { gradients = means; }
  detail::ArraysByName buffer_arrays() override { return {{"mean", running_mean}}; }
  void write_buffers(const detail::ArraysByName& values) override {
    running_mean = values.at("mean").to(device);
  }

  ElementType type = ElementType::kFloat32;
  ArrayDevice device;
  Array table;
  Array running_mean;
  detail::GradientsByName gradients;
  bool fails_once = false;
};

struct Trainer {
  bool step(float gradient, std::int64_t samples, const StepOptions& options = {}) {
    learner->gradients = {{"table", learner->rows_of({gradient, gradient, gradient})}};
    const bool has_applied = accumulator.step(samples, options);
    EXPECT_TRUE(learner->gradients.empty());
    return has_applied;
  }
  float weight() const { return learner->rows().front(); }
  float buffer() const { return learner->running_mean.to_vector<float>().front(); }
  void set_buffer(float value) const {
    learner->running_mean = Array::of<float>({value}).to(learner->device);
  }

  std::shared_ptr<TableLearner> learner;
  Accumulator accumulator;
};

class Accumulators : public WithBroker {
 protected:
  void add_member(const AccumulatorOptions& options = {}, float weight = 10) {
    join(groups);
    const auto learner = std::make_shared<TableLearner>();
    learner->type = type;
    learner->device = device;
    learner->table = learner->rows_of({weight, weight, weight});
    learner->running_mean = Array::of<float>({0}).to(device);
    members.push_back({learner, {groups.back(), learner, options}});
  }
  void add_members(std::size_t count, const AccumulatorOptions& options = {}) {
    for (std::size_t rank = 0; rank < count; ++rank) add_member(options);
  }

  // Each share is a gradient and its samples.
  std::vector<bool> step_all(const std::vector<std::pair<float, std::int64_t>>& shares) {
    return in_threads(members.size(), [&](std::size_t rank) {
      return members[rank].step(shares.at(rank).first, shares.at(rank).second);
    });
  }

  void expect_all(float weight, std::int64_t version) const {
    for (const Trainer& member : members) {
      EXPECT_EQ(member.weight(), weight);
      EXPECT_EQ(member.accumulator.version(), version);
    }
  }

  void check_means_of_gradients_and_buffers() {
    add_members(3);
    members[0].set_buffer(8);
    members[1].set_buffer(16);
    EXPECT_THAT(step_all({{1, 1}, {5, 3}, {99, 0}}), testing::Each(true));
    expect_all(6, 1);
    for (const Trainer& member : members) EXPECT_EQ(member.buffer(), 14);

    members[0].set_buffer(18);  // The others count with the value that they have left alone.
    step_all({{1, 1}, {1, 1}, {1, 2}});
    for (const Trainer& member : members) EXPECT_EQ(member.buffer(), 15);

    members[1].set_buffer(kInfinity);
    EXPECT_THAT(step_all({{1, 1}, {kInfinity, 1}, {1, 1}}), testing::Each(false));
    expect_all(5, 2);
    for (const Trainer& member : members) {
      EXPECT_EQ(member.buffer(), 15);
      EXPECT_EQ(member.accumulator.skipped(), 1);
    }
  }

  ElementType type = ElementType::kFloat32;
  ArrayDevice device = kCpu;
  std::vector<Group> groups;
  std::vector<Trainer> members;
};

TEST_F(Accumulators, ApplyWeightedMeansAndSkipWhatIsNotFinite) {
  check_means_of_gradients_and_buffers();
}

TEST_F(Accumulators, DoTheSameOnAGpu) {
  const InstalledFake accelerator;
  const FakeArithmetic arithmetic;
  device = gpu(1);
  type = ElementType::kBFloat16;
  check_means_of_gradients_and_buffers();
}

TEST_F(Accumulators, SumHalvesInFloat32AndSkipAMeanThatOverflowsThem) {
  type = ElementType::kFloat16;
  add_members(2);
  EXPECT_THAT(step_all({{1000, 1000}, {1000, 1000}}), testing::Each(true));
  expect_all(-990, 1);
  const auto step = [&](std::size_t rank) {
    return members[rank].step(60'000, 1, {.loss_scale = 0.5});
  };
  EXPECT_THAT(in_threads(2, step), testing::Each(false));
}

TEST_F(Accumulators, GiveAJoinerTheStateAndDropItsEarlyGradient) {
  add_member();
  EXPECT_TRUE(members[0].step(1, 1));
  add_member({}, 50);
  EXPECT_THAT(step_all({{2, 3}, {99, 1}}), testing::Each(true));
  expect_all(7, 2);
  EXPECT_EQ(members[1].accumulator.samples(), 3);
}

TEST_F(Accumulators, GoOnFromTheHighestVersion) {
  add_member();
  add_member({}, 50);
  members[1].accumulator.restore(7);
  step_all({{99, 1}, {1, 1}});
  expect_all(49, 8);
}

TEST_F(Accumulators, KeepTheGradientOfARoundThatAMemberHasLeft) {
  add_members(2);
  step_all({{1, 1}, {1, 1}});
  auto alone = std::async(std::launch::async, [this] { return members[0].step(2, 5); });
  groups[1].leave();
  EXPECT_TRUE(alone.get());
  EXPECT_EQ(members[0].weight(), 7);
  EXPECT_EQ(members[0].accumulator.samples(), 5);
}

TEST_F(Accumulators, MendAMemberWhoseStepHasFailed) {
  add_members(2);
  members[0].learner->fails_once = true;
  const auto train = [this](std::size_t rank) {
    int failures = 0;
    while (members[rank].accumulator.version() < 3) {
      failures += thrown<std::runtime_error>([&] { members[rank].step(1, 1); }) ==
                  "the optimizer has failed";
    }
    return failures;
  };
  EXPECT_THAT(in_threads(2, train), testing::ElementsAre(1, 0));
  expect_all(7, 3);
}

TEST_F(Accumulators, FillABatchExactlyWhileAnotherThreadWatches) {
  add_members(3, {.batch_size = 12});
  const std::jthread watcher([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (members[0].accumulator.version() > 1) {
        EXPECT_EQ(from_tree<double>(members[0].accumulator.metrics()), 4);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  const auto train = [this](std::size_t rank) {
    std::vector<std::int64_t> sizes;
    Trainer& member = members[rank];
    while (member.accumulator.version() < 5) {
      if (member.step(1, 2, {.metrics = number(4)})) sizes.push_back(member.accumulator.samples());
    }
    return sizes;
  };
  EXPECT_THAT(in_threads(3, train), testing::Each(std::vector<std::int64_t>(5, 12)));
  expect_all(5, 5);
}

TEST_F(Accumulators, ApplyAnOverlappedRoundOneCallLater) {
  add_members(2, {.overlap = true});
  EXPECT_THAT(step_all({{1, 1}, {3, 1}}), testing::Each(false));
  expect_all(10, 0);
  EXPECT_THAT(step_all({{1, 1}, {1, 1}}), testing::Each(true));
  expect_all(8, 1);
  for (Trainer& member : members) EXPECT_TRUE(member.accumulator.flush());
  expect_all(7, 2);
  EXPECT_FALSE(members[0].accumulator.flush());
}

TEST_F(Accumulators, AverageMetricsOfDifferentTypesAndKeys) {
  add_members(2);
  const std::vector given{dict({{"loss", leaf(Array::of<float>({1, 2}))}, {"count", number(0)}}),
                          dict({{"loss", leaf(Array::of<std::int32_t>({5, 2}))},
                                {"count", number(2)},
                                {"rare", leaf(Array::of<float>({7}, {}))}})};
  in_threads(2, [&](std::size_t rank) {
    return members[rank].step(1, rank == 0 ? 1 : 3, {.metrics = given[rank]});
  });
  for (const Trainer& member : members) {
    EXPECT_TRUE(
        same(member.accumulator.metrics(), dict({{"loss", leaf(Array::of<double>({4, 2}))},
                                                 {"count", leaf(Value(1.5))},
                                                 {"rare", leaf(Array::of<float>({7}, {}))}})));
  }
}

Composite sparse_rows(const std::vector<std::int64_t>& rows, const std::vector<float>& values) {
  const auto count = std::ssize(rows);
  return {.sizes = {3, 1}, .parts = {Array::of(rows, {1, count}), Array::of(values, {count, 1})}};
}

TEST_F(Accumulators, KeepSparseGradientsSparse) {
  add_members(3, {.sparse = {"table"}});
  members[0].learner->gradients = {{"table", sparse_rows({2, 0, 2}, {1, 4, 3})}};
  members[1].learner->gradients = {{"table", sparse_rows({2}, {2})}};
  members[2].learner->gradients = {{"table", sparse_rows({}, {})}};
  in_threads(3, [this](std::size_t rank) {
    return members[rank].accumulator.step(rank % 2 == 0 ? 1 : 2);
  });
  for (const Trainer& member : members) {
    EXPECT_THAT(member.learner->rows(), testing::ElementsAre(9, 10, 8));
  }
}

TEST(SparseSum, SortsByEveryDimAndRefusesPartsThatDoNotFit) {
  const Composite grid{.sizes = {2, 9},
                       .parts = {Array::of<std::int64_t>({1, 0, 1, 0, 2, 8, 2, 3}, {2, 4}),
                                 Array::of<double>({1, 2, 4, 8})}};
  const Composite sum = sparse_sum(std::array{grid, grid});
  EXPECT_THAT(sum.parts[0].to_vector<std::int64_t>(), testing::ElementsAre(0, 0, 1, 3, 8, 2));
  EXPECT_THAT(sum.parts[1].to_vector<double>(), testing::ElementsAre(16, 4, 10));

  EXPECT_THROW(sparse_sum(std::array{grid, sparse_rows({0}, {1})}), BatchError);
  Composite short_of_values = grid;
  short_of_values.parts[1] = Array::of<double>({1});
  EXPECT_THROW(sparse_sum({&short_of_values, 1}), EncodeError);
}

TEST_F(Accumulators, RefuseAGradientOfAnotherShape) {
  add_member();
  members[0].learner->gradients = {{"table", Array::zeros<float>({2})}};
  EXPECT_EQ(thrown<std::invalid_argument>([this] { members[0].accumulator.step(1); }),
            "the parameter 'table' has shape (3, 1), but its gradient has (2,)");
  EXPECT_TRUE(members[0].step(1, 1));
  expect_all(9, 1);
}

}  // namespace
}  // namespace oxcart::test
