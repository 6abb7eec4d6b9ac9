#include "oxcart/batching/fair_share.h"

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <string>

namespace oxcart {
namespace {

class Turns : public testing::Test {
 protected:
  void add(char caller, int count = 1, std::int32_t priority = 0, std::int64_t rows = 1) {
    for (int i = 0; i < count; ++i) {
      const FairShare::Ticket ticket = share_.admit(&keys_.at(caller), priority, rows);
      queue.emplace(ticket.rank(), std::pair(caller, ticket));
    }
  }

  std::string serve(std::size_t count) {
    std::string callers;
    while (callers.size() < count && !queue.empty()) {
      const auto [caller, ticket] = queue.extract(queue.begin()).mapped();
      ticket.redeem();
      callers += caller;
    }
    return callers;
  }

  std::map<Rank, std::pair<char, FairShare::Ticket>> queue;

 private:
  FairShare share_;
  std::array<char, 128> keys_{};
};

TEST_F(Turns, ANewcomerAlternatesWithAFlood) {
  add('a', 1000);
  EXPECT_EQ(serve(3), "aaa");
  add('b', 3);
  EXPECT_EQ(serve(8), "abababaa");
}

TEST_F(Turns, CallersThatComeBackAtOnceDoNotStarveAFlood) {
  add('a', 3);
  add('b');
  add('c');
  std::string order;
  while (order.size() < 9) {
    order += serve(1);
    if (order.back() != 'a') add(order.back());
  }
  EXPECT_EQ(order, "abcabcabc");
}

TEST_F(Turns, AreCountedInRows) {
  add('a', 2, 0, 3);
  add('b', 5);
  EXPECT_EQ(serve(7), "abbbabb");
}

TEST_F(Turns, AtOnePriorityLeaveThoseAtAnotherAlone) {
  add('a', 100);
  add('h', 50, 1);
  EXPECT_EQ(serve(51), std::string(50, 'h') + "a");
  add('b', 2);
  EXPECT_EQ(serve(4), "abab");
}

TEST_F(Turns, AFloodThatWasCancelledIsNotHeldAgainstItsCaller) {
  add('a', 1000);
  queue.clear();
  add('b', 3);
  add('a');
  EXPECT_EQ(serve(4), "babb");
}

TEST_F(Turns, SurviveTheForgettingOfIdleCallers) {
  add('a', 10);
  for (int priority = 1; priority < 1000; ++priority) {
    add('x', 1, priority);
    ASSERT_EQ(serve(1), "x");
  }
  EXPECT_EQ(serve(4), "aaaa");
  add('b', 2);
  EXPECT_EQ(serve(4), "abab");
}

}  // namespace
}  // namespace oxcart
