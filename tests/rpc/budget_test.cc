// How a server shares out `max_total_queued_bytes`.

#include "protocol/budget.h"

#include <array>
#include <limits>

#include "support.h"

namespace oxcart::rpc {
namespace {

class Budgets : public testing::Test {
 protected:
  static constexpr std::uint64_t kMib = 1 << 20;
  static constexpr std::uint64_t kTotal = 64 * kMib;

  /// Returns whether it is granted at once.
  bool ask(std::uint64_t caller, std::string_view function, const Budget::Ask& what) {
    const std::uint64_t before = granted_to(caller, function);
    budget.ask({nullptr, caller}, function, what);
    return granted_to(caller, function) > before;
  }

  void release_all(std::uint64_t caller, std::string_view function) {
    const std::uint64_t bytes = granted_to(caller, function);
    held_[{caller, std::string(function)}] = 0;
    budget.release({nullptr, caller}, function, bytes);
  }

  std::uint64_t granted_to(std::uint64_t caller, std::string_view function) {
    for (const Budget::Command& command : budget.take_commands()) {
      held_[{command.caller.stream, command.function}] += command.bytes;
      recalls += command.bytes == 0 ? 1 : 0;
    }
    return held_[{caller, std::string(function)}];
  }

  Budget budget{kTotal};
  int recalls = 0;

 private:
  std::map<std::pair<std::uint64_t, std::string>, std::uint64_t> held_;
};

TEST_F(Budgets, HoldAnyNumberOfCallersToTheTotal) {
  for (std::uint64_t caller = 0; caller < 64; ++caller) ask(caller, "stuck", {15 * kMib});
  EXPECT_EQ(budget.granted(), 4 * (15 * kMib));
  EXPECT_EQ(budget.waiting(), 60);
}

TEST_F(Budgets, RecallNothingWhileThereIsPlenty) {
  for (std::uint64_t caller = 0; caller < 8; ++caller) EXPECT_TRUE(ask(caller, "f", {kMib}));
  EXPECT_EQ(recalls, 0);
}

TEST_F(Budgets, LeaveRoomForOtherCallersAndFunctions) {
  while (ask(0, "stuck", {kMib})) {
  }
  EXPECT_NEAR(budget.granted(), 32 * kMib, 3 * kMib);
  std::uint64_t caller = 1;
  while (ask(caller, "stuck", {kMib})) ++caller;
  EXPECT_NEAR(budget.granted(), 48 * kMib, kMib);
  for (caller = 0; caller < 8; ++caller) EXPECT_TRUE(ask(caller, "other", {kMib}));
}

TEST_F(Budgets, LetEachFunctionHaveOneCallOfAnySize) {
  EXPECT_TRUE(ask(0, "stuck", {2 * kTotal}));
  EXPECT_TRUE(ask(0, "other", {kTotal}));
  EXPECT_FALSE(ask(1, "other", {kMib}));
  release_all(0, "other");
  EXPECT_EQ(granted_to(1, "other"), kMib);
}

TEST_F(Budgets, LetNoSmallCallPassALargeOne) {
  EXPECT_TRUE(ask(0, "f", {10 * kMib}));
  EXPECT_FALSE(ask(1, "f", {kTotal}));
  EXPECT_FALSE(ask(2, "f", {kMib}));
  release_all(0, "f");
  EXPECT_EQ(granted_to(1, "f"), kTotal);
  EXPECT_EQ(granted_to(2, "f"), 0);
}

TEST_F(Budgets, ServeByPriorityThenThoseThatHoldNothingThenAge) {
  EXPECT_TRUE(ask(0, "f", {kMib}));
  EXPECT_TRUE(ask(9, "f", {60 * kMib}));
  for (const std::uint64_t caller : {0, 1, 2}) ask(caller, "f", {60 * kMib});
  ask(3, "f", {60 * kMib, 1});
  budget.take_commands();
  std::vector<std::uint64_t> served{9};
  while (budget.waiting() > 0) {
    budget.release({nullptr, served.back()}, "f", 60 * kMib);
    served.push_back(budget.take_commands().at(0).caller.stream);
  }
  EXPECT_EQ(served, (std::vector<std::uint64_t>{9, 3, 1, 2, 0}));
}

TEST_F(Budgets, MoveUpAWaiterOnceItHoldsNothing) {
  EXPECT_TRUE(ask(0, "f", {kMib}));
  EXPECT_TRUE(ask(9, "f", {50 * kMib}));
  EXPECT_FALSE(ask(0, "f", {60 * kMib}));
  EXPECT_FALSE(ask(1, "f", {60 * kMib}));
  release_all(0, "f");
  release_all(9, "f");
  EXPECT_EQ(granted_to(0, "f"), 60 * kMib);
  EXPECT_EQ(granted_to(1, "f"), 0);
}

TEST_F(Budgets, HoldUpNobodyForACallThatHasGone) {
  EXPECT_TRUE(ask(0, "f", {10 * kMib}));
  EXPECT_FALSE(ask(1, "f", {kTotal}));
  EXPECT_FALSE(ask(2, "f", {kMib}));
  EXPECT_TRUE(ask(1, "f", {0, std::numeric_limits<std::int32_t>::min()}));
  EXPECT_EQ(granted_to(2, "f"), kMib);
  EXPECT_EQ(budget.waiting(), 0);
}

TEST_F(Budgets, LetInAWholeBatchOfUnequalCalls) {
  const std::array sizes{40 * kMib, 40 * kMib, kMib, kMib};
  for (std::size_t i = 0; i < sizes.size(); ++i) EXPECT_TRUE(ask(i, "f", {sizes[i], 0, 4})) << i;
  for (std::uint64_t caller = 4; caller < 20; ++caller) ask(caller, "f", {40 * kMib, 0, 4});
  EXPECT_LE(budget.granted(), 5 * (40 * kMib));
}

TEST_F(Budgets, TakeBackAllThatALostCallerHad) {
  EXPECT_TRUE(ask(0, "f", {kTotal}));
  EXPECT_FALSE(ask(0, "f", {kMib}));
  EXPECT_FALSE(ask(1, "f", {kMib}));
  budget.forget({nullptr, 0});
  EXPECT_EQ(granted_to(1, "f"), kMib);
  budget.forget({nullptr, 1});
  EXPECT_EQ(budget.granted(), 0);
  EXPECT_EQ(budget.waiting(), 0);
}

}  // namespace
}  // namespace oxcart::rpc
