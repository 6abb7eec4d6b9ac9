#include "oxcart/batching/adaptive_wait.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <string>

#include "traffic_simulation.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;
using traffic::Duration;
using traffic::Model;
using traffic::Simulation;
using traffic::TimePoint;

TEST(CostModel, SplitsTheCostOnceItHasSeenTwoSizes) {
  CostModel cost;
  cost.observe(1, 10s);
  EXPECT_EQ(cost.fixed(), 0s) << "a first run is no guide";
  cost.observe(16, 26ms);
  EXPECT_EQ(cost.fixed(), 26ms);
  cost.observe(2, 12ms);
  EXPECT_EQ(cost.fixed(), 10ms);
  EXPECT_EQ(cost.predict(100), 110ms);
}

TEST(CostModel, OneStallCountsForLittleAndAQuickerModelAtOnce) {
  CostModel cost;
  for (const Duration time : {8ms, 8ms, 8000ms}) cost.observe(4, time);
  EXPECT_EQ(cost.fixed(), 9ms);
  cost.observe(4, 1ms);
  EXPECT_EQ(cost.fixed(), 1ms);
}

TEST(CostModel, AStallAtANewSizeLeavesTheFixedCost) {
  CostModel cost;
  for (const std::int64_t rows : {1, 1, 8}) cost.observe(rows, 10ms);
  cost.observe(61, 1s);
  EXPECT_EQ(cost.fixed(), 10ms);
  EXPECT_GT(cost.predict(61), 999ms) << "deadlines go by the worst";
}

// Four blocking callers of a function that takes 10 ms, who have shown that they come back at once.
class PromptCallers : public testing::Test {
 protected:
  static constexpr std::int64_t kCallers = 4;

  AdaptiveWait trained(std::size_t workers = 1) {
    AdaptiveWait adaptive_wait(workers);
    for (int round = 0; round < 10; ++round) {
      AdaptiveWait::BatchRun run{now, kCallers, {}};
      for (const char& key : keys) {
        adaptive_wait.on_arrival(&key, now);
        run.callers.push_back(&key);
      }
      adaptive_wait.on_start();
      adaptive_wait.on_end(run, now += 10ms, true);
    }
    return adaptive_wait;
  }

  // How long the batch is held once so many of them are back.
  Duration wait_with(AdaptiveWait adaptive_wait, std::size_t back,
                     TimePoint deadline = TimePoint::max()) {
    for (std::size_t i = 0; i < back; ++i) adaptive_wait.on_arrival(&keys.at(i), now);
    return adaptive_wait.due({back, static_cast<std::int64_t>(back), now, deadline}) - now;
  }

  std::array<char, kCallers> keys{};
  TimePoint now{1h};
};

TEST_F(PromptCallers, AreWaitedForAsLongAsTheyAreWorth) {
  const AdaptiveWait adaptive_wait = trained();
  EXPECT_EQ(wait_with(adaptive_wait, 1), 10ms);
  EXPECT_EQ(wait_with(adaptive_wait, 3), Duration(10ms) / 3);
}

TEST_F(PromptCallers, FireTheBatchOnceAllAreWaiting) { EXPECT_EQ(wait_with(trained(), 4), 0s); }

TEST_F(PromptCallers, AreNotWaitedForWhileAnotherWorkerIsFree) {
  EXPECT_EQ(wait_with(trained(2), 1), 0s);
}

TEST_F(PromptCallers, NeverCostACallItsDeadline) {
  const AdaptiveWait adaptive_wait = trained();
  EXPECT_EQ(wait_with(adaptive_wait, 1, now + 24ms), 4ms);
  EXPECT_LE(wait_with(adaptive_wait, 1, now + 10ms), 0s);
}

TEST_F(PromptCallers, AreForgottenOnceTheyHaveLeft) {
  AdaptiveWait adaptive_wait = trained();
  for (int round = 0; round < 300; ++round) {
    adaptive_wait.on_arrival(keys.data(), now);
    adaptive_wait.on_start();
    const AdaptiveWait::BatchRun run{now, 1, {keys.data()}};
    adaptive_wait.on_end(run, now += 10ms, true);
    if (round == 0) {
      EXPECT_EQ(wait_with(adaptive_wait, 1), 0s);
    }
  }
  EXPECT_EQ(adaptive_wait.caller_count(), 1U);
}

TEST_F(PromptCallers, AreNotWaitedForOnceTheirLinksHaveEnded) {
  AdaptiveWait adaptive_wait = trained();
  adaptive_wait.on_departure(&keys[3]);
  EXPECT_GT(wait_with(adaptive_wait, 2), 0s);
  EXPECT_EQ(wait_with(adaptive_wait, 3), 0s);
  adaptive_wait.on_departure(&keys[2]);
  adaptive_wait.on_departure(&adaptive_wait);  // It never called.
  EXPECT_EQ(wait_with(adaptive_wait, 2), 0s);

  adaptive_wait.on_arrival(&keys[3], now);  // Back, and waiting.
  EXPECT_GT(wait_with(adaptive_wait, 1), 0s);
  EXPECT_EQ(wait_with(adaptive_wait, 2), 0s);
}

TEST_F(PromptCallers, AWithdrawnCallLeavesItsCallerAway) {
  AdaptiveWait adaptive_wait = trained();
  adaptive_wait.on_arrival(&keys.back(), now);
  adaptive_wait.on_withdrawal(&keys.back());
  EXPECT_GT(wait_with(adaptive_wait, 2), 0s);
  EXPECT_EQ(wait_with(adaptive_wait, 4), 0s);
}

struct Case {
  std::string name;
  Model model;
  std::function<double(Simulation)> score;  // Higher is better.
};

std::vector<Case> cases() {
  std::vector<Case> all;
  for (const auto& [kind, model] : {std::pair{"Cheap", Model{25us, 1us}},
                                    {"Costly", Model{5ms, 5us}},
                                    {"Linear", Model{25us, 100us}}}) {
    const auto closed = [&, kind = kind, model = model](int callers, int window, Duration think) {
      all.push_back({fmt::format("{}_{}x{}_thinking_{}us", kind, callers, window, think / 1us),
                     model,
                     [=](Simulation run) { return run.throughput(callers, window, think); }});
    };
    for (const Duration think : {10us, 200us, 2000us, 20'000us}) {
      for (const int callers : {1, 8, 64}) closed(callers, 1, think);
      closed(1, 32, think);
    }
    const auto open = [&, kind = kind, model = model](Duration period, int burst, Duration gap) {
      for (const int callers : {1, 8}) {
        all.push_back({fmt::format("{}_{}_calls_{}us_apart_every_{}us_from_{}", kind, burst,
                                   gap / 1us, period / 1us, callers),
                       model,
                       [=](Simulation run) { return 1 / run.p99(period, burst, gap, callers); }});
      }
    };
    for (const Duration period : {200us, 1000us, 5000us}) open(period, 1, {});
    for (const Duration period : {30ms, 2000ms}) {
      for (const Duration gap : {5us, 100us}) open(period, 8, gap);
    }
  }
#ifdef OXCART_SANITIZED
  // A sanitizer looks at the code and not at the ratios, and makes each case ten times as slow.
  std::erase_if(all, [count = 0](const Case&) mutable { return count++ % 16 != 0; });
#endif
  return all;
}

class Sweep : public testing::TestWithParam<Case> {};

TEST_P(Sweep, TheDefaultIsWithinATenthOfTheBestFixedWait) {
  const auto& [name, model, score] = GetParam();
  double best = score({model, 0us});
  for (Duration wait = 5us; wait < 15ms; wait *= 2) best = std::max(best, score({model, wait}));
  const double ratio = score({model, std::nullopt}) / best;
  RecordProperty("ratio", fmt::format("{:.3f}", ratio));
  EXPECT_GE(ratio, 1 / 1.1);
}

INSTANTIATE_TEST_SUITE_P(AdaptiveWait, Sweep, testing::ValuesIn(cases()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace oxcart
