#include "oxcart/batching/batch_policy.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <map>
#include <random>
#include <string>

namespace oxcart {
namespace {

using Policy = BatchPolicy<char>;
using std::chrono::milliseconds;

constexpr Policy::Duration kTick{1};
constexpr Policy::Duration kOnlyFull = Policy::Duration::max();

Policy::TimePoint at_ms(int ms) { return Policy::TimePoint(milliseconds(ms)); }

// Like "a0+2 b0+1 full": each slice's task, offset and rows, and why the batch closed.
std::string take(Policy& policy, Policy::TimePoint now, std::string_view dead = {}) {
  const auto batch = policy.take(now, [dead](char task) { return dead.find(task) < dead.size(); });
  if (!batch) return "nothing";
  std::string text;
  for (const auto& [task, offset, rows] : batch->slices) {
    text += fmt::format("{}{}+{} ", task, offset, rows);
  }
  constexpr std::array kReasons{"full", "max_wait", "idle", "drain", "max_cost"};
  return text + kReasons.at(static_cast<std::size_t>(batch->reason));
}

TEST(BatchPolicy, WithNoMaxWaitWhatIsQueuedIsReady) {
  Policy policy({2}, std::nullopt);
  for (const char task : {'a', 'b', 'c'}) policy.add(task, 0, 1, at_ms(1));
  EXPECT_EQ(take(policy, at_ms(1)), "a0+1 b0+1 full");
  EXPECT_EQ(take(policy, at_ms(1)), "c0+1 idle");
  EXPECT_EQ(take(policy, at_ms(1)), "nothing");
  EXPECT_EQ(policy.next_due(), Policy::TimePoint::max());
}

TEST(BatchPolicy, EachLaneClosesOnItsOldestTasksDeadline) {
  Policy policy({8}, milliseconds(10));
  policy.add('a', 1, 1, at_ms(1));
  policy.add('b', 2, 1, at_ms(5));
  policy.add('c', 1, 1, at_ms(9));
  EXPECT_EQ(policy.next_due(), at_ms(11));
  EXPECT_EQ(policy.ready_rank(at_ms(11) - kTick), std::nullopt);
  EXPECT_EQ(take(policy, at_ms(11) - kTick), "nothing");
  EXPECT_EQ(policy.ready_rank(at_ms(11)), Rank{});
  EXPECT_EQ(take(policy, at_ms(11)), "a0+1 c0+1 max_wait");
  EXPECT_EQ(take(policy, at_ms(15) - kTick), "nothing");
  EXPECT_EQ(take(policy, at_ms(15)), "b0+1 max_wait");
  EXPECT_EQ(policy.lane_count(), 0U);
}

TEST(BatchPolicy, TasksAndLanesGoByRank) {
  Policy policy({2}, std::nullopt);
  policy.add('a', 1, 1, at_ms(0), {}, {0, 5});
  policy.add('b', 2, 1, at_ms(1), {}, {0, 4});
  policy.add('c', 1, 1, at_ms(2), {}, {0, 6});
  policy.add('d', 1, 1, at_ms(3), {}, {-1, 9});
  EXPECT_EQ(policy.ready_rank(at_ms(3)), (Rank{-1, 9}));
  EXPECT_EQ(take(policy, at_ms(3)), "d0+1 a0+1 full");
  EXPECT_EQ(take(policy, at_ms(3)), "b0+1 idle");
  EXPECT_EQ(take(policy, at_ms(3)), "c0+1 idle");
}

TEST(BatchPolicy, MaxWaitFollowsTheOldestTaskWhateverItsRank) {
  Policy policy({3}, milliseconds(10));
  policy.add('a', 1, 1, at_ms(4), {}, {0, 1});
  policy.add('b', 2, 1, at_ms(5), {}, {-1, 1});
  policy.add('c', 1, 1, at_ms(2), {}, {0, 2});
  EXPECT_EQ(policy.next_due(), at_ms(12));
  EXPECT_EQ(take(policy, at_ms(12) - kTick), "nothing");
  EXPECT_EQ(take(policy, at_ms(12)), "a0+1 c0+1 max_wait");
  EXPECT_EQ(policy.next_due(), at_ms(15));
}

TEST(BatchPolicy, AFullLaneOvertakesAnOlderOneOnlyUntilThatIsDue) {
  Policy policy({2}, milliseconds(10));
  policy.add('a', 1, 1, at_ms(0));
  for (const char task : {'b', 'c', 'd', 'e'}) policy.add(task, 2, 1, at_ms(1));
  EXPECT_EQ(take(policy, at_ms(10) - kTick), "b0+1 c0+1 full");
  EXPECT_EQ(take(policy, at_ms(10)), "a0+1 max_wait");
  EXPECT_EQ(take(policy, at_ms(10)), "d0+1 e0+1 full");
}

TEST(BatchPolicy, SplitsOnlyATaskThatFitsNoBatch) {
  Policy policy({32}, milliseconds(10));
  policy.add('a', 0, 20, at_ms(0));
  policy.add('b', 0, 20, at_ms(0));
  policy.add('c', 0, 40, at_ms(1));
  EXPECT_EQ(take(policy, at_ms(1)), "a0+20 full");
  EXPECT_EQ(take(policy, at_ms(1)), "b0+20 c0+12 full");
  EXPECT_EQ(take(policy, at_ms(11) - kTick), "nothing");
  EXPECT_EQ(take(policy, at_ms(11)), "c12+28 max_wait");
}

TEST(BatchPolicy, WaitingForEverGivesOnlyFullBatchesUntilDrained) {
  Policy policy({8}, kOnlyFull);
  policy.add('a', 0, 5, at_ms(1));
  policy.add('b', 0, 5, at_ms(1));
  EXPECT_EQ(take(policy, at_ms(1)), "a0+5 b0+3 full");
  EXPECT_EQ(policy.next_due(), Policy::TimePoint::max());
  EXPECT_EQ(take(policy, Policy::TimePoint::max() - kTick), "nothing");
  policy.drain();
  EXPECT_EQ(take(policy, at_ms(1)), "b3+2 drain");
}

TEST(BatchPolicy, TasksThatAreKeptWholeAreNotSplitToFillABatch) {
  Policy policy({8}, kOnlyFull);
  policy.keep_tasks_whole();
  policy.add('a', 0, 5, at_ms(1));
  policy.add('b', 0, 5, at_ms(1));
  EXPECT_EQ(take(policy, at_ms(1)), "a0+5 full");
  EXPECT_EQ(take(policy, at_ms(1)), "nothing");
  policy.add('c', 0, 11, at_ms(1));  // It fits no batch.
  EXPECT_EQ(take(policy, at_ms(1)), "b0+5 c0+3 full");
  EXPECT_EQ(take(policy, at_ms(1)), "c3+8 full");
}

TEST(BatchPolicy, ABatchTakesNoMoreThanTheRoomOrMaxSize) {
  Policy policy({3}, std::nullopt);
  for (char task = 'a'; task <= 'g'; ++task) policy.add(task, 0, 1, at_ms(0));
  policy.set_room(1);
  EXPECT_EQ(take(policy, at_ms(0)), "a0+1 full");
  EXPECT_EQ(take(policy, at_ms(0)), "b0+1 full");
  policy.set_room(4);
  EXPECT_EQ(take(policy, at_ms(0)), "c0+1 d0+1 e0+1 full");
  EXPECT_EQ(take(policy, at_ms(0)), "f0+1 g0+1 idle");
}

TEST(BatchPolicy, ADeadTaskNeitherFillsNorHurriesABatch) {
  Policy policy({2}, milliseconds(10));
  policy.add('a', 0, 1, at_ms(0));
  policy.add('b', 0, 1, at_ms(5));
  EXPECT_EQ(take(policy, at_ms(10), "a"), "nothing");
  EXPECT_EQ(policy.size(), 1U);
  EXPECT_EQ(policy.next_due(), at_ms(15));
}

TEST(BatchPolicy, TasksWithoutRowsAreServedAndRemoved) {
  Policy policy({2}, std::nullopt);
  for (const char task : {'a', 'b', 'c'}) policy.add(task, 0, 0, at_ms(0));
  policy.remove_if([](char task) { return task == 'c'; });
  EXPECT_EQ(take(policy, at_ms(0)), "a0+0 b0+0 idle");
}

TEST(BatchPolicy, GivesEveryRowOnceAndInOrder) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&random](int limit) { return static_cast<int>(random() % limit); };
    const std::array<std::optional<Policy::Duration>, 3> waits{{{}, milliseconds(5), kOnlyFull}};
    const int max_size = 1 + below(8);
    BatchPolicy<int> policy({max_size}, waits.at(seed % 3));
    // A task is the number of its first row within its lane, times the lanes, plus its lane.
    std::array<int, 3> added{};
    std::array<std::int64_t, 3> served{};
    for (int now = 0; now <= 50; ++now) {
      const int lane = below(3);
      const int rows = below(12);
      policy.add(added.at(lane) * 3 + lane, lane, rows, at_ms(now));
      added.at(lane) += rows;
      if (now == 50) policy.drain();
      while (now == 50 || below(3) > 0) {
        const auto batch = policy.take(at_ms(now), [](int) { return false; });
        if (!batch) break;
        ASSERT_LE(batch->rows, max_size);
        ASSERT_TRUE(seed % 3 != 2 || now == 50 || batch->rows == max_size);
        std::int64_t& next = served.at(batch->slices.front().task % 3);
        const std::int64_t first = next;
        for (const auto& slice : batch->slices) {
          ASSERT_EQ(slice.task % 3, batch->slices.front().task % 3);
          ASSERT_EQ(slice.task / 3 + slice.offset, next);
          next += slice.rows;
        }
        ASSERT_EQ(next - first, batch->rows);
      }
    }
    EXPECT_TRUE(std::ranges::equal(served, added));
    EXPECT_EQ(policy.size(), 0U);
  }
}

Extents length(std::int64_t size) {
  Extents extents;
  extents.add_leaf({size});
  return extents;
}

// Tasks of one row, named from 'a'.
void add_lengths(Policy& policy, std::initializer_list<std::int64_t> sizes) {
  for (char task = 'a'; const std::int64_t size : sizes) {
    policy.add(task++, 0, 1, at_ms(0), length(size));
  }
}

TEST(LengthGroups, TheOldestTaskTakesAlongTheNearestLengths) {
  Policy policy({3}, std::nullopt);
  add_lengths(policy, {50, 5, 90, 48, 6, 53, 4});
  EXPECT_EQ(take(policy, at_ms(0)), "a0+1 d0+1 f0+1 full");
  EXPECT_EQ(take(policy, at_ms(0)), "b0+1 e0+1 g0+1 full");
  EXPECT_EQ(take(policy, at_ms(0)), "c0+1 idle");
}

TEST(LengthGroups, AGroupTakesNoMoreThanTheRoom) {
  Policy policy({4}, std::nullopt);
  add_lengths(policy, {50, 5, 48, 6, 53});
  policy.set_room(2);
  EXPECT_EQ(take(policy, at_ms(0)), "a0+1 c0+1 full");
  EXPECT_EQ(take(policy, at_ms(0)), "b0+1 d0+1 idle");
}

TEST(LengthGroups, MaxCostClosesABatchBeforeItsDeadline) {
  Policy policy({8, 100}, milliseconds(10));
  add_lengths(policy, {30, 30});
  EXPECT_EQ(take(policy, at_ms(10) - kTick), "nothing");
  policy.add('c', 0, 1, at_ms(1), length(40));
  EXPECT_EQ(take(policy, at_ms(1)), "a0+1 b0+1 max_cost");
  EXPECT_EQ(take(policy, at_ms(11) - kTick), "nothing");
  EXPECT_EQ(take(policy, at_ms(11)), "c0+1 max_wait");
}

constexpr std::int64_t kOutlierLength = 1 << 20;

TEST(LengthGroups, AFullBatchThatIsMostlyPaddingRunsInPartsAtOnce) {
  Policy policy({10}, kOnlyFull);
  add_lengths(policy, {kOutlierLength, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1});
  EXPECT_EQ(take(policy, at_ms(0)), "a0+1 e0+1 f0+1 g0+1 h0+1 i0+1 j0+1 k0+1 max_cost");
  EXPECT_EQ(take(policy, at_ms(0)), "b0+1 c0+1 max_cost");
  EXPECT_EQ(take(policy, at_ms(0)), "nothing");
}

TEST(LengthGroups, AnOutlierIsLeftForABatchOfItsOwn) {
  Policy policy({10}, std::nullopt);
  policy.add('a', 0, 9, at_ms(0), length(1));
  policy.add('b', 0, 1, at_ms(0), length(kOutlierLength));
  EXPECT_EQ(take(policy, at_ms(0)), "a0+9 max_cost");
  EXPECT_EQ(take(policy, at_ms(0)), "b0+1 idle");
}

TEST(LengthGroups, ACallersTasksCanBeKeptInOrder) {
  Policy policy({2}, std::nullopt);
  policy.keep_callers_order();
  add_lengths(policy, {50, 5, 50});
  EXPECT_EQ(take(policy, at_ms(0)), "a0+1 b0+1 full");
}

TEST(BatchPolicy, NothingWaitsWhileItIsHurried) {
  Policy policy({8}, kOnlyFull);
  policy.set_hurried(true);
  policy.add('a', 0, 1, at_ms(0));
  EXPECT_EQ(take(policy, at_ms(0)), "a0+1 idle");
  policy.set_hurried(false);
  policy.add('b', 0, 1, at_ms(0));
  EXPECT_EQ(take(policy, at_ms(0)), "nothing");
}

TEST(LengthGroups, FillerRowsCountTowardsTheCost) {
  const BatchLimits limits{8, 100, {2, 4, 8}};
  EXPECT_EQ(limits.rows_allowed(length(12)), 8);
  EXPECT_EQ(limits.rows_allowed(length(13)), 4);
  EXPECT_EQ(limits.rows_allowed(length(51)), 0);
  EXPECT_EQ(limits.rows_allowed(length(0)), 8);
  Extents huge;
  huge.add_leaf({1LL << 40, 1LL << 40});
  EXPECT_EQ(limits.rows_allowed(huge), 0);
}

TEST(LengthGroups, ATaskOfNoRowsDoesNotOvertakeAnOlderOne) {
  Policy policy({2}, std::nullopt);
  add_lengths(policy, {5, 90, 6});
  policy.add('d', 0, 0, at_ms(1), length(5));
  EXPECT_EQ(take(policy, at_ms(1)), "a0+1 c0+1 d0+0 full");
  EXPECT_EQ(policy.next_due(), at_ms(0));
}

TEST(LengthGroups, RandomTasksAreServedOnceWithinTheLimitsOldestFirst) {
  struct Waiting {
    Extents extents;
    std::int64_t rows;
    std::int64_t served = 0;
  };
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&random](int bound) { return static_cast<std::int64_t>(random() % bound); };
    BatchLimits limits{1 + below(8)};
    if (seed % 2 == 0) limits.max_cost = 72 + below(200);
    if (seed % 5 == 0) limits.sizes = {2, 4, 8};
    const std::array<std::optional<Policy::Duration>, 3> waits{std::nullopt, milliseconds(7),
                                                               kOnlyFull};
    BatchPolicy<int> policy(limits, waits.at(seed % 3));
    std::map<int, Waiting> waiting;  // By arrival, in milliseconds.

    const auto serve = [&](int now) {
      const auto batch = policy.take(at_ms(now), [](int /*task*/) { return false; });
      if (!batch) {
        if (seed % 3 == 2 || waiting.empty()) return false;
        EXPECT_TRUE(seed % 3 == 1 && now < waiting.begin()->first + 7);
        return false;
      }
      EXPECT_EQ(batch->slices.at(0).task, waiting.begin()->first);
      Extents padded;
      std::int64_t total = 0;
      for (const auto& [task, offset, rows] : batch->slices) {
        Waiting& entry = waiting.at(task);
        EXPECT_EQ(offset, entry.served);
        EXPECT_TRUE(rows > 0 || entry.rows == 0);
        padded.widen(entry.extents);
        total += rows;
        entry.served += rows;
        if (entry.served == entry.rows) waiting.erase(task);
      }
      EXPECT_EQ(batch->rows, total);
      EXPECT_LE(total, limits.max_size);
      EXPECT_LE(limits.rounded_up(total) * padded.positions(), limits.max_cost.value_or(1 << 20));
      return !HasFailure();
    };

    for (int now = 0; now < 100; ++now) {
      Extents extents;
      extents.add_leaf({below(7), 1 + below(6)});
      extents.add_leaf({below(30)});
      const std::int64_t rows = below(3) == 0 ? below(12) : 1;
      waiting.emplace(now, Waiting{extents, rows});
      policy.add(now, 0, rows, at_ms(now), extents);
      while (below(3) == 0 && serve(now)) {
      }
    }
    policy.drain();
    while (serve(100)) {
    }
    ASSERT_TRUE(waiting.empty());
    ASSERT_EQ(policy.size(), 0U);
  }
}

}  // namespace
}  // namespace oxcart
