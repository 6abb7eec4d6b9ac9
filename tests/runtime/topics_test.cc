#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "oxcart/peer.h"
#include "topics/host_tree.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;

// Member n is on host n, unless it joins otherwise.
class HostTrees : public testing::Test {
 protected:
  void add_hosts(std::uint64_t count) {
    for (std::uint64_t id = 1; id <= count; ++id) {
      tree.join(id, id, std::to_string(id));
      parent(id);
    }
  }

  std::optional<wire::Source> route(std::uint64_t id, Duration waited = {},
                                    std::uint64_t failed = 0) {
    return tree.route({"t", id, {1, known, 0}, waited, failed, offsets[id], cut_off.contains(id)},
                      now);
  }
  /// 0 is the publisher.
  std::uint64_t parent(std::uint64_t id, Duration waited = {}, std::uint64_t failed = 0) {
    return route(id, waited, failed).value().member;
  }
  void have(std::uint64_t id, Duration took) {
    tree.on_have({"t", id, {1, known + 1, 0}, {id, 0, 0}, took});
  }

  std::vector<std::uint64_t> parents(std::uint64_t count) {
    std::vector<std::uint64_t> all;
    for (std::uint64_t id = 1; id <= count; ++id) all.push_back(parent(id));
    return all;
  }

  HostTree tree{true};
  TimePoint now = TimePoint(1h);
  std::uint64_t known = 0;
  std::map<std::uint64_t, std::uint64_t> offsets;
  std::set<std::uint64_t> cut_off;
};

TEST_F(HostTrees, HostsFillABinaryTreeAndKeepTheirPlaces) {
  add_hosts(7);
  EXPECT_THAT(parents(7), testing::ElementsAre(0, 0, 1, 1, 2, 2, 3));
  now += 1h;
  EXPECT_THAT(parents(7), testing::ElementsAre(0, 0, 1, 1, 2, 2, 3));
}

TEST_F(HostTrees, WithoutRelaysEachHostAsksThePublisher) {
  tree = HostTree(false);
  add_hosts(4);
  EXPECT_THAT(parents(4), testing::Each(0));
}

TEST_F(HostTrees, OneMemberFetchesForItsHostUntilItFallsSilent) {
  add_hosts(1);
  tree.join(2, 1, "2");
  tree.join(3, 1, "3");
  now += 1h;
  EXPECT_FALSE(route(2));  // The first has had no cause to speak.
  EXPECT_TRUE(route(1, 9s));
  EXPECT_FALSE(route(2, 9s));
  now += 4s;
  EXPECT_EQ(route(2, 13s).value().kind, wire::Source::kPublisher);
  EXPECT_FALSE(route(3, 13s));
  have(2, 1s);
  EXPECT_EQ(route(3).value().locator.process, 2U);
  tree.leave(2);
  EXPECT_EQ(route(1).value().kind, wire::Source::kPublisher);
}

TEST_F(HostTrees, TheChildrenOfAFailedRelayGoToRelaysOutsideItsSubtree) {
  add_hosts(7);
  now += 3s;
  EXPECT_EQ(parent(3, {}, 1), 5U);
  EXPECT_EQ(parent(4, {}, 1), 5U);
  EXPECT_EQ(parent(7), 3U);
  EXPECT_EQ(parent(3, {}, 1), 5U);  // A late report blames nobody else.

  // The publisher gets its second child back only with the next value.
  EXPECT_EQ(parent(6), 2U);
  ++known;
  EXPECT_EQ(parent(6), 0U);
}

TEST_F(HostTrees, ARelayThatOneHostCannotReachKeepsItsPlace) {
  add_hosts(4);
  have(1, 1s);
  EXPECT_EQ(parent(3, {}, 1), 2U);
  EXPECT_THAT(parents(4), testing::ElementsAre(0, 0, 2, 1));
}

TEST_F(HostTrees, AHostStaysBelowARelayThatIsItselfWaiting) {
  add_hosts(7);
  now += 3s;
  parent(3);
  EXPECT_EQ(parent(7, {}, 3), 3U);
  offsets[3] = 1;
  parent(3);
  EXPECT_NE(parent(7, {}, 3), 3U);
}

TEST_F(HostTrees, AHostLeavesALostRelayBeforeThePublisherHearsOfTheLoss) {
  add_hosts(4);
  const wire::Route request{
      .topic = "t", .member = 3, .known = {}, .failed_relay = 1, .is_relay_lost = true};
  EXPECT_EQ(tree.route(request, now).value().member, 2U);
}

TEST_F(HostTrees, AHostThatRelaysKeepFailingGoesToThePublisherAndTriesAgainLater) {
  for (std::uint64_t id = 1; id <= 6; ++id) offsets[id] = 1;
  add_hosts(7);
  std::uint64_t relay = parent(7);
  for (int failures = 0; failures < 3; ++failures) {
    ASSERT_NE(relay, 0U);
    relay = parent(7, {}, relay);
    parents(6);
  }
  EXPECT_EQ(relay, 0U);
  now += 1min;
  EXPECT_EQ(parent(7), 0U);
  EXPECT_EQ(parent(1), 0U);
  EXPECT_EQ(parent(2), 0U);
  now += 1h;
  parents(7);
  EXPECT_LE(std::ranges::count(parents(7), 0), 2);
}

TEST_F(HostTrees, HostsThatAreCutOffDisplaceNobodyAndReturnOnceTheyHaveALink) {
  add_hosts(7);
  cut_off = {3, 4};
  parents(7);
  now += 1h;
  // They are told which relay to seek a link to, and take none of its places meanwhile.
  EXPECT_THAT(parents(7), testing::ElementsAre(0, 0, 5, 5, 2, 2, 3));
  cut_off = {};
  EXPECT_THAT(parents(7), testing::ElementsAre(0, 0, 5, 5, 2, 2, 3));
}

TEST_F(HostTrees, AHostThatWasCutOffIsNotPutBelowItsOwnChild) {
  add_hosts(4);
  tree.leave(2);
  cut_off = {1};
  EXPECT_EQ(parent(1), 0U);
  cut_off = {};
  EXPECT_EQ(parent(1), 0U);
}

TEST_F(HostTrees, ASlowHostBecomesALeafButNotWhenAllAreSlow) {
  add_hosts(6);
  now += 5s;
  EXPECT_EQ(parent(1, 5s), 0U);
  for (const std::uint64_t id : {2, 5, 6}) have(id, 100ms);
  EXPECT_NE(parent(1, 5s), 0U);
  EXPECT_NE(parent(3, 5s), 1U);
  EXPECT_NE(parent(4, 5s), 1U);
}

TEST_F(HostTrees, WhateverHappensEveryHostHasAShortWayToThePublisher) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  std::set<std::uint64_t> live;
  for (int step = 0; step < 3000; ++step) {
    const std::uint64_t id = 1 + random() % 40;
    now += 100ms;
    known = step;
    if (live.insert(id).second) tree.join(id, id, "");
    const std::uint64_t relay = parent(id, 1s * (random() % 3));
    switch (random() % 4) {
      case 0:
        parent(id, {}, relay);
        break;
      case 1:
        tree.leave(id);
        live.erase(id);
        break;
      default:
        have(id, 100ms * (random() % 20));
    }
  }
  ++known;
  now += 1h;
  std::map<std::uint64_t, std::uint64_t> parent_of;
  for (int round = 0; round < 5; ++round) {
    for (const std::uint64_t id : live) parent_of[id] = parent(id);
  }
  std::map<std::uint64_t, int> children;
  for (const auto& [id, above] : parent_of) {
    EXPECT_LE(++children[above], 2) << above;
    int depth = 0;
    for (std::uint64_t at = id; at != 0; at = parent_of.at(at)) ASSERT_LE(++depth, 12);
  }
}

// A peer that shares no memory is a host of its own, with two subscribers.
TEST(RelayedTopic, EveryValueIsWholeWhileRelaysComeAndGo) {
  const PeerOptions options{.token = "0123456789abcdef", .shared_memory = false, .spin = false};
  Peer publisher(options);
  const std::string address = publisher.listen();
  std::deque<Peer> peers;
  std::deque<Subscription> subscriptions;
  const auto add_host = [&] {
    peers.emplace_back(options).connect(address);
    for (int i = 0; i < 2; ++i)
      subscriptions.push_back(peers.back().subscribe(publisher.name(), "t"));
  };
  for (int i = 0; i < 5; ++i) add_host();

  const auto value = [](std::int64_t version) {
    std::string bytes;
    for (int i = 0; bytes.size() < 1'500'000; ++i)
      bytes += std::to_string(version * i) + std::string(999, ' ');
    return bytes;
  };
  for (std::int64_t version = 1; version <= 4; ++version) {
    publisher.publish("t", value(version));
    if (version % 2 == 0) {
      peers.pop_front();
      for (int i = 0; i < 2; ++i) subscriptions.pop_front();
      add_host();
    }
    for (const Subscription& subscription : subscriptions) {
      ASSERT_TRUE(subscription.wait<std::string>(version - 1, 30s).tree == value(version));
    }
  }
  TopicStats total;
  for (const Peer& peer : peers) {
    total.mapped += peer.stats().topics.at("t").mapped;
    total.bytes_served += peer.stats().topics.at("t").bytes_served;
  }
  EXPECT_GT(total.mapped, 0U);
  EXPECT_GT(total.bytes_served, 0U);
}

}  // namespace
}  // namespace oxcart
