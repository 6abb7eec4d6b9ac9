// Cuts, restarts, goodbyes and silence.

#include <gmock/gmock.h>

#include "protocol_pair.h"

namespace oxcart::rpc {
namespace {

using State = LinkProtocol::State;
using testing::ElementsAre;

constexpr Duration kDeadAfter = ProtocolPair::kLimits.dead_after;
constexpr Duration kBeat = kDeadAfter / FailureDetector::kBeatsPerDeadAfter;

// Cuts after `offset` bytes, counted over both directions. Returns whether there were so many.
bool converse_with_a_cut(std::size_t offset, const std::string& block) {
  ProtocolPair pair(Limits{});
  pair.open();
  std::size_t left = offset;
  bool was_cut = false;
  const auto carry = [&](ProtocolEnd& from, ProtocolEnd& to) {
    if (!was_cut) left -= pair.carry(from, to, left);
    if (left == 0 && !std::exchange(was_cut, true)) {
      pair.cut();
      pair.open();
    }
    if (was_cut) pair.deliver();
  };
  pair.call("f", "one", {.schema = "schema"});
  pair.call("f", "two", {.schema = "schema", .lent = block});
  carry(pair.client, pair.server);
  pair.reply(1, "TWO");
  pair.reply(0, "ONE");
  carry(pair.server, pair.client);
  pair.call("g", "three", {.schema = "schema"});
  carry(pair.client, pair.server);

  const auto& served = pair.server.served;
  EXPECT_THAT(pair.served_functions(), ElementsAre("f", "f", "g"));
  EXPECT_EQ(served.at(0).message.body, "one");
  EXPECT_TRUE(view(served.at(1).message.blocks.at(0)) == block);
  EXPECT_EQ(*served.at(2).message.schema, "schema");
  EXPECT_EQ(pair.client.effects.ended.size(), 2);
  EXPECT_EQ(pair.client.result(0), "TWO");
  EXPECT_EQ(pair.client.result(1), "ONE");
  EXPECT_EQ(pair.client.protocol.stream(), 1);
  return was_cut;
}

TEST(Resuming, GoesOnFromEveryByteOfAConversation) {
  std::size_t offset = 0;
  for (; converse_with_a_cut(offset, noise(50)); ++offset) ASSERT_FALSE(HasFailure()) << offset;
  EXPECT_GT(offset, 5 * sizeof(FrameHeader));
}

TEST(Resuming, GoesOnFromEveryByteOfTheHeadersOfALongMessage) {
  const std::string block = noise(kMaxContentBytes + 10);
  for (const std::size_t start : {std::size_t{0}, kMaxContentBytes}) {
    for (std::size_t offset = start + 60; offset < start + 340; ++offset) {
      ASSERT_TRUE(converse_with_a_cut(offset, block) && !HasFailure()) << offset;
    }
  }
}

class ProtocolStreams : public testing::Test, public ProtocolPair {
 protected:
  ProtocolStreams() {
    open();
    call("f", payload, {.schema = "schema"});
    deliver();
  }

  /// Ticks the client whenever it asks for that, and at `end`.
  void tick_until(TimePoint end) {
    for (TimePoint next = now; next < end; next = client.protocol.tick(now, client.effects)) {
      now = next;
    }
    client.protocol.tick(now = end, client.effects);
  }

  void expect_lost_at(TimePoint time, const std::string& reason) {
    tick_until(time - 1ns);
    ASSERT_TRUE(client.effects.ended.empty());
    EXPECT_EQ(client.protocol.tick(now, client.effects), time);
    tick_until(time);
    EXPECT_EQ(client.error(0).kind(), ErrorKind::kPeerLost);
    EXPECT_TRUE(client.error(0).may_have_run());
    EXPECT_CONTAINS(client.error(0).what(), reason);
  }

  std::string refusal(const Offer& offer) {
    return thrown<Refused>([&] { server.protocol.accept(offer, now, server.effects); });
  }
};

TEST_F(ProtocolStreams, KeepCallsAndPauseFlowsAcrossAReconnection) {
  const Flow& flow = *server.served.at(0).arrival.flow;
  cut();
  EXPECT_TRUE(flow.is_paused());
  call("g");
  reply(0, "late");
  attach(client, server);
  EXPECT_EQ(server.protocol.state(), State::kOpening);
  EXPECT_TRUE(flow.is_paused());
  deliver();
  EXPECT_FALSE(flow.is_paused());
  EXPECT_TRUE(server.effects.flows_resumed);
  EXPECT_EQ(client.result(0), "late");
  EXPECT_THAT(served_functions(), ElementsAre("f", "g"));
}

TEST_F(ProtocolStreams, LoseCallsInFlightToARestartAndSendItLaterOnes) {
  ProtocolEnd restarted("client", 3, kLimits);
  cut();
  call("g", {}, {.schema = "schema"});
  now += FailureDetector::kGrace - 1ns;
  EXPECT_CONTAINS(thrown<Refused>([&] { attach(client, restarted); }), "'server' is taken");
  now += 1ns;
  attach(client, restarted);
  carry(restarted, client);
  carry(client, restarted);
  ASSERT_EQ(client.effects.ended.size(), 1);
  EXPECT_STREQ(client.error(0).what(),
               "the call to 'f' on 'server' was lost: the peer has restarted");
  EXPECT_TRUE(client.error(0).may_have_run());
  ASSERT_EQ(restarted.served.size(), 1);
  EXPECT_EQ(restarted.served[0].function, "g");
  EXPECT_EQ(*restarted.served[0].message.schema, "schema");
}

TEST_F(ProtocolStreams, StartAfreshOnceOneEndHasGivenUp) {
  cut();
  server.protocol.end("enough", server.effects);
  EXPECT_TRUE(server.served.at(0).abandoned.load());
  open();
  EXPECT_CONTAINS(client.error(0).what(), "the other peer had given up the link");
  call("f", payload, {.schema = "schema"});
  deliver();
  EXPECT_EQ(*server.served.at(1).message.schema, "schema");
  reply(0);
  EXPECT_EQ(to_client(), 0);
}

TEST_F(ProtocolStreams, EndWithTheirSharedMemory) {
  cut();
  client.protocol.end("enough", client.effects);
  open([](const BlockEntry&) { return Block(); });
  call("f");
  EXPECT_CONTAINS(refusal({client.instance, 9}), "linked already");
  cut();
  EXPECT_EQ(client.protocol.state(), State::kDown);
  EXPECT_STREQ(client.error(1).what(), "the call to 'f' on 'server' was lost: cut");
}

TEST_F(ProtocolStreams, RefuseANamesakeAndAHandshakeThatIsOvertaken) {
  EXPECT_CONTAINS(refusal({7, 9}), "'client' is taken by another live peer");
  EXPECT_CONTAINS(refusal({client.instance, attempt, ResumePoint()}), "linked already");
  EXPECT_EQ(server.protocol.state(), State::kUp);
  client.protocol.accept({server.instance, 8}, now, client.effects);
  client.protocol.accept({server.instance, 9}, now, client.effects);
  const auto attach_earlier = [&] {
    client.protocol.attach(client, {server.instance, 8}, nullptr, now, client.effects);
  };
  EXPECT_CONTAINS(thrown<Refused>(attach_earlier), "a later connection");
}

TEST_F(ProtocolStreams, LearnFromAGoodbyeWhichCallsCannotHaveRun) {
  call("unread");
  server.protocol.say_goodbye({ErrorKind::kOther, "closed"}, now, server.effects);
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("f"));
  EXPECT_TRUE(server.served[0].abandoned.load());
  ASSERT_EQ(client.effects.ended.size(), 2);
  for (const std::size_t i : {0, 1}) {
    const Error& error = client.error(i);
    EXPECT_CONTAINS(error.what(), "was lost: the peer was closed");
    EXPECT_EQ(error.may_have_run(), std::string(error.what()).starts_with("the call to 'f'"));
  }
  EXPECT_TRUE(client.protocol.was_orderly() && client.protocol.is_idle());
}

TEST_F(ProtocolStreams, CancelTheirCallsAndSendTheirAnswersBeforeAGoodbye) {
  const std::string answer = noise(5000);
  server.capacity = 100;
  reply(0, answer);
  server.protocol.say_goodbye({ErrorKind::kOther, "closed"}, now, server.effects);
  deliver();
  EXPECT_EQ(client.result(0), answer);
  EXPECT_EQ(client.protocol.state(), State::kDown);
  call("f");
  client.protocol.say_goodbye({ErrorKind::kOther, "closed"}, now, client.effects);
  EXPECT_EQ(client.error(1).kind(), ErrorKind::kCancelled);
}

TEST_F(ProtocolStreams, TellTheOtherEndWhyTheyEnd) {
  server.protocol.end("no\nmemory", server.effects);
  deliver();
  EXPECT_EQ(client.protocol.last_error(), "the peer dropped the link: no\\x0amemory");
  EXPECT_FALSE(client.protocol.was_orderly());
}

TEST_F(ProtocolStreams, FindAPeerSilentAfterDeadAfter) {
  expect_lost_at(now + kDeadAfter, "nothing was heard for dead_after, which is 10 s");
  EXPECT_EQ(client.protocol.state(), State::kDown);
}

TEST_F(ProtocolStreams, DoubtAConnectionAfterHalfOfThat) {
  EXPECT_TRUE(client.protocol.is_sound(server.instance, now + kDeadAfter / 2 - 1ns));
  EXPECT_FALSE(client.protocol.is_sound(server.instance, now + kDeadAfter / 2));
  EXPECT_FALSE(client.protocol.is_sound(7, now));
}

TEST_F(ProtocolStreams, FindAPeerMissingAfterTheGraceButStillResume) {
  cut();
  expect_lost_at(now + FailureDetector::kGrace, "cut, and the peer has not come back");
  open();
  deliver();
  EXPECT_EQ(client.protocol.stream(), 1);
  EXPECT_TRUE(server.served.at(0).abandoned.load());
}

TEST_F(ProtocolStreams, FindAPeerGoneAfterTheGraceIfItsHostRefuses) {
  cut();
  client.protocol.on_redial(FailureDetector::Redial::kRefused);
  expect_lost_at(now + FailureDetector::kGrace, "cut, and the peer is no longer at its address");
  EXPECT_EQ(client.protocol.state(), State::kDown);
}

TEST_F(ProtocolStreams, WaitForDeadAfterWhileRedialling) {
  cut();
  client.protocol.on_redial(FailureDetector::Redial::kTrying);
  expect_lost_at(now + kDeadAfter, "cut, and nothing was heard");
}

TEST_F(ProtocolStreams, FindAPeerStalledThatTalksButReadsNothing) {
  client.protocol.tick(now, client.effects);
  client.capacity = 0;
  call("g");
  const TimePoint stalled_at = now + FailureDetector::kStallFactor * kDeadAfter;
  while (now + kBeat < stalled_at) {
    tick_until(now + kBeat);
    client.protocol.on_heard(now);
  }
  tick_until(stalled_at - 1ns);
  EXPECT_EQ(client.protocol.state(), State::kUp);
  tick_until(stalled_at);
  EXPECT_EQ(client.protocol.last_error(), "nothing was read for 30 s");
}

TEST_F(ProtocolStreams, LiveOnHeartbeatsWhileAHandlerRuns) {
  for (int beat = 0; beat < 100; ++beat) {
    tick_until(now + kBeat);
    server.protocol.tick(now, server.effects);
    deliver();
  }
  EXPECT_EQ(client.count_heard(FrameKind::kAck), 101);
  EXPECT_TRUE(client.effects.ended.empty());
}

TEST_F(ProtocolStreams, DoNotTakeTheirOwnFreezeForSilence) {
  now += 10 * kDeadAfter;
  expect_lost_at(now + kDeadAfter, "nothing was heard");
}

TEST_F(ProtocolStreams, IgnoreAReadersClockFromBeforeTheirFreeze) {
  const TimePoint before = std::exchange(now, now + 10 * kDeadAfter);
  client.protocol.tick(now, client.effects);
  client.protocol.on_heard(before);
  expect_lost_at(now + kDeadAfter, "nothing was heard");
}

}  // namespace
}  // namespace oxcart::rpc
