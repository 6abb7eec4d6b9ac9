// A glob's choice among four replicas, each behind a real `LinkProtocol`, on a clock that the test
// sets.

#include "protocol/replica_choice.h"

#include <array>
#include <random>

#include "protocol_pair.h"

namespace oxcart::rpc {
namespace {

class Replicas : public testing::Test {
 protected:
  static constexpr Duration kStep = 5ms;
  static constexpr Duration kTimeout = 1s;

  /// It answers in one step, except that it fails within the step.
  struct Server : ProtocolPair {
    Server() : ProtocolPair(Limits{}) {
      features = kFeatureGrants;
      server.functions.add(std::array{ListedFunction{"f"}});
      open();
    }

    double failure_rate = 0;
    bool hangs = false;
    std::size_t looked_at = 0;
    std::vector<std::size_t> running;
  };

  struct Totals {
    std::size_t calls = 0;
    std::size_t failures = 0;
    std::size_t to_first = 0;
  };

  /// Keeps `callers` calls in flight, for `count` calls.
  Totals run(std::size_t callers, std::size_t count) {
    totals_ = {};
    while (totals_.calls < count) {
      for (Server& one : servers) step(one);
      while (in_flight_ < callers && totals_.calls < count) call();
    }
    return totals_;
  }

  std::array<Server, 4> servers;

 private:
  void call() {
    std::vector<Replica> replicas;
    for (std::size_t i = 0; i < servers.size(); ++i) {
      Server& one = servers.at((next_ + i) % servers.size());
      replicas.push_back(one.client.protocol.as_replica("f", one.now).value());
    }
    const std::size_t chosen =
        (next_ + choose_replica(replicas, CallMode::kCall).index) % servers.size();
    next_ = chosen + 1;
    ++totals_.calls;
    ++in_flight_;
    totals_.to_first += chosen == 0 ? 1 : 0;
    Server& one = servers.at(chosen);
    one.call("f", {}, {.deadline = one.now + kTimeout});
    one.deliver();
    const std::size_t index = one.looked_at++;
    if (std::bernoulli_distribution(one.failure_rate)(random_)) {
      one.server.protocol.fail(one.server.served.at(index).arrival.request,
                               Error::remote("T", "m", "tb"), 0, one.now);
    } else if (!one.hangs) {
      one.running.push_back(index);
    }
    collect(one);
  }

  void step(Server& one) {
    one.now += kStep;
    for (const std::size_t index : std::exchange(one.running, {})) one.reply(index);
    one.expire(one.now);
    collect(one);
  }

  void collect(Server& one) {
    one.deliver();
    for (const Effects::Ending& ending : std::exchange(one.client.effects.ended, {})) {
      --in_flight_;
      totals_.failures += std::holds_alternative<Error>(ending.outcome) ? 1 : 0;
    }
  }

  Totals totals_;
  std::size_t in_flight_ = 0;
  std::size_t next_ = 0;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

TEST_F(Replicas, ThatAreEqualShareTheCalls) { EXPECT_EQ(run(16, 400).to_first, 100); }

TEST_F(Replicas, ThatFailAllOrHalfOfTheirCallsGetFew) {
  for (const double rate : {1.0, 0.5}) {
    for (const std::size_t callers : {1, 16}) {
      servers[0].failure_rate = rate;
      EXPECT_LT(run(callers, 1000).failures, 50) << rate << " " << callers;
    }
  }
}

TEST_F(Replicas, ThatRecoverGetTheirShareAgain) {
  servers[0].failure_rate = 1;
  run(4, 400);
  servers[0].failure_rate = 0;
  run(4, 1200);
  EXPECT_NEAR(run(16, 400).to_first, 100, 5);
}

TEST_F(Replicas, ThatRecoverAreTriedThoughAnOldCallNeverEnds) {
  servers[0].hangs = true;
  run(4, 1000);
  servers[0].hangs = false;
  run(1, 500);
  run(64, 2000);
  EXPECT_GT(run(64, 640).to_first, 100);
}

TEST_F(Replicas, ThatHangGetFew) {
  run(16, 100);
  servers[0].hangs = true;
  EXPECT_LT(run(16, 3000).to_first, 30);
}

TEST_F(Replicas, ThatHangDoNotDrawTheCallsOfThoseThatFailSome) {
  run(16, 100);
  servers[0].hangs = true;
  run(16, 400);
  for (std::size_t i = 1; i < servers.size(); ++i) servers.at(i).failure_rate = 0.3;
  EXPECT_LT(run(16, 1000).to_first, 5);
}

TEST_F(Replicas, ThatAllFailAlikeAllGetCalls) {
  for (Server& one : servers) one.failure_rate = 1;
  run(1, 100);
  EXPECT_NEAR(run(1, 400).to_first, 100, 5);
}

TEST_F(Replicas, ThatLackTheFunctionGetNoneUntilTheyHaveIt) {
  ProtocolEnd& first = servers[0].server;
  first.protocol.list_functions(first.functions.remove("f"));
  EXPECT_EQ(run(16, 200).to_first, 0);
  first.protocol.list_functions(first.functions.add(std::array{ListedFunction{"f"}}));
  EXPECT_NEAR(run(16, 400).to_first, 100, 5);
}

std::size_t choose(const Replica& first, const Replica& second, CallMode mode = CallMode::kOpen) {
  return choose_replica(std::array{first, second}, mode).index;
}

TEST(Openings, GoByTheSessionsAndThenByTheLoad) {
  EXPECT_EQ(choose({.sessions = 2}, {.load = 100, .sessions = 1}), 1U);
  EXPECT_EQ(choose({.load = 2, .sessions = 1}, {.load = 1, .sessions = 1}), 1U);
  EXPECT_EQ(choose({.load = 1}, {.sessions = 100}, CallMode::kCall), 1U);
}

TEST(Openings, AvoidABadReplicaThoughItHasFewerSessions) {
  const Replica good{.sessions = 8};
  EXPECT_EQ(choose({.load = 1, .in_flight = 1, .is_overdue = true}, good), 1U);
  EXPECT_EQ(choose({.lacks_function = true}, good), 1U);
  EXPECT_EQ(choose({.failure_rate = 1, .may_be_retried = false}, good), 1U);
}

}  // namespace
}  // namespace oxcart::rpc
