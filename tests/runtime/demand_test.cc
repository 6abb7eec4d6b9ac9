#include "topics/demand.h"

#include <gtest/gtest.h>

namespace oxcart {
namespace {

using namespace std::chrono_literals;

class Demands : public testing::Test {
 protected:
  static constexpr std::size_t kLarge = kSmallValueBytes + 1;

  void read_after(rpc::Duration pause) {
    demand.on_read_begun(now += pause);
    demand.on_read_ended(now);
  }

  rpc::TimePoint now;
  Demand demand{now};
};

TEST_F(Demands, EndWithOneLargeValueThatIsNotRead) {
  demand.on_fetched(kSmallValueBytes, now);
  EXPECT_TRUE(demand.wants_each(now + 1h));
  demand.on_fetched(kLarge, now);
  EXPECT_FALSE(demand.wants_each(now));
  demand.on_fetched(kLarge, now);
  EXPECT_EQ(demand.quiet(), 2 * Demand::kShortestQuiet);
  read_after(0s);
  EXPECT_TRUE(demand.wants_each(now + 1h));
  EXPECT_EQ(demand.quiet(), Demand::kShortestQuiet);
}

TEST_F(Demands, LastWhileAReaderKeepsItsPace) {
  read_after(10s);
  read_after(1s);
  demand.on_fetched(kLarge, now);
  EXPECT_TRUE(demand.wants_each(now + 19s));
  EXPECT_FALSE(demand.wants_each(now + 20s));
}

TEST_F(Demands, LastThroughAWaitWhichIsNoGapBetweenReads) {
  demand.on_read_begun(now);
  demand.on_fetched(kLarge, now);
  EXPECT_TRUE(demand.wants_each(now += 1h));
  demand.on_read_ended(now);
  demand.on_fetched(kLarge, now);
  EXPECT_FALSE(demand.wants_each(now));
}

}  // namespace
}  // namespace oxcart
