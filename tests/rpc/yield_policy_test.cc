// When waiters stop yielding, on a fake clock.

#include "oxcart/rpc/yield_policy.h"

#include "support.h"

namespace oxcart::rpc {
namespace {

class Yields : public testing::Test {
 protected:
  void yield_for(Duration duration, int times = 1) {
    for (int i = 0; i < times; ++i) {
      ASSERT_TRUE(policy.may_yield(now));
      policy.on_yield(now, now + duration);
      now += duration;
    }
  }

  /// Steps to the end of the pause, and returns its length.
  Duration sit_out() {
    const TimePoint start = now;
    while (!policy.may_yield(now) && now - start < 10s) now += 100us;
    return now - start;
  }

  YieldPolicy policy;
  TimePoint now;
};

TEST_F(Yields, GoOnAmongThreadsThatTakeTurns) {
  yield_for(YieldPolicy::kLongYield - 1ns, 1000);
  EXPECT_EQ(sit_out(), 0ms);
}

TEST_F(Yields, GoOnWhenLongOnesAreRare) {
  for (int round = 0; round < 10; ++round) {
    yield_for(1s);
    yield_for(1us, YieldPolicy::kShortYieldsToForget);
  }
  EXPECT_EQ(sit_out(), 0ms);
}

TEST_F(Yields, PauseForLongerWhileLongOnesRecurAndStartOverAfterwards) {
  for (int round = 0; round < 2; ++round) {
    for (const Duration pause : {0ms, 2ms, 8ms, 32ms, 128ms, 250ms, 250ms}) {
      yield_for(YieldPolicy::kLongYield);
      EXPECT_EQ(sit_out(), pause);
      yield_for(1us, YieldPolicy::kShortYieldsToForget - 1);
    }
    yield_for(1us);
  }
}

TEST_F(Yields, CountOneDelayOnceHoweverManyThreadsSawIt) {
  for (const Duration pause : {0ms, 2ms, 8ms}) {
    const TimePoint start = now;
    yield_for(3ms);
    for (int thread = 0; thread < 8; ++thread) policy.on_yield(start + 1us, now + 1us);
    EXPECT_EQ(sit_out(), pause);
  }
}

}  // namespace
}  // namespace oxcart::rpc
