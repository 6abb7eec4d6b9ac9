// Grants, and the order of calls to functions that share a queue.

#include <gmock/gmock.h>

#include <array>

#include "protocol_pair.h"

namespace oxcart::rpc {
namespace {

using testing::ElementsAre;

class ProtocolGrants : public testing::Test, public ProtocolPair {
 protected:
  static constexpr std::uint64_t kTotal = 4 << 20;
  static constexpr Budget::Caller kRival{nullptr, 1};

  ProtocolGrants() : ProtocolPair({.max_total_queued_bytes = kTotal}) {
    features = kFeatureGrants;
    server.functions.add(std::array{ListedFunction{"set"}, ListedFunction{"get"}});
    server.functions.add(std::array{ListedFunction{"own"}});
  }

  /// Like a caller that does not stay for the answer to its ask.
  CallId queue(std::string_view function, std::string_view body, const Extras& extras = {}) {
    if (const CallId id = call(function, body, extras)) return id;
    calls().stop_expecting_grant({function});
    return call(function, body, extras);
  }

  void rival_asks(std::string_view function, std::uint64_t bytes) {
    server.budget.ask(kRival, function, {bytes});
    server.deliver_commands();
  }
  void rival_leaves() {
    server.budget.forget(kRival);
    server.deliver_commands();
  }

  /// What the server says to a frame about "own" that the client's protocol did not write.
  std::string refusal_of(FrameHeader header) {
    header.name_bytes = 3;
    return thrown<ProtocolError>([&] { server.read(std::string(bytes_of(header)) + "own", now); });
  }

  const std::string large = noise(1 << 20);
};

TEST_F(ProtocolGrants, AreNotNeededForSmallCallsOrReservedFunctions) {
  open();
  for (int i = 0; i < 32; ++i) EXPECT_NE(call("own", payload), 0);
  EXPECT_NE(call("oxcart/post", large), 0);
  deliver();
  EXPECT_EQ(server.served.size(), 33);
  EXPECT_EQ(server.count_heard(FrameKind::kAsk), 0);
}

TEST_F(ProtocolGrants, AreAskedForOnceAndKept) {
  open();
  for (std::size_t i = 0; i < 5; ++i) {
    queue("own", large);
    deliver();
    reply(i);
    deliver();
  }
  EXPECT_EQ(client.effects.ended.size(), 5);
  EXPECT_EQ(server.count_heard(FrameKind::kAsk), 1);
}

TEST_F(ProtocolGrants, ComeBackOnRecallAsTheirCallsAreAnswered) {
  open();
  queue("own", large);
  deliver();
  rival_asks("own", kTotal);
  deliver();
  EXPECT_EQ(server.budget.waiting(), 1);
  reply(0);
  deliver();
  EXPECT_EQ(server.budget.waiting(), 0);
  EXPECT_EQ(server.budget.granted(), kTotal);
}

TEST_F(ProtocolGrants, HoldBackEveryByteOfACallAndOutlastACut) {
  open();
  rival_asks("own", kTotal);
  queue("own", large);
  deliver();
  EXPECT_LT(server.protocol.traffic().bytes_received, 1000);
  rival_leaves();
  cut();
  open();
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("own"));
}

TEST_F(ProtocolGrants, ThatNeverComeFailTheCallAsOverloadedAndLeaveNoClaim) {
  open();
  rival_asks("own", kTotal);
  queue("own", large, {.deadline = now + 1s});
  deliver();
  EXPECT_EQ(server.budget.waiting(), 1);
  expire(now + 1s);
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kOverloaded);
  EXPECT_FALSE(client.error(0).may_have_run());
  EXPECT_CONTAINS(client.error(0).what(), "max_total_queued_bytes");
  deliver();
  EXPECT_EQ(server.budget.waiting(), 0);

  EXPECT_TRUE(calls().as_replica("own", now).blocked_for);
  rival_leaves();
  deliver();
  EXPECT_FALSE(calls().as_replica("own", now).blocked_for);
}

TEST_F(ProtocolGrants, AreNeededForTheHeadOfALongRequest) {
  open();
  deliver();
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kLongRequest, .slot = 0, .body_bytes = 1 << 20}),
                  "left of its limit");
}

TEST_F(ProtocolGrants, AreHeldByATransferThatIsOpen) {
  open();
  queue("own", large);
  to_server();
  to_client();
  to_server(2 * sizeof(FrameHeader) + 3 + kMaxContentBytes);
  ASSERT_EQ(server.count_heard(FrameKind::kPiece), 1);
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kRelease, .call = 1 << 20}),
                  "releases what its calls to 'own' hold");
}

TEST_F(ProtocolGrants, CannotBeMadeUp) {
  open();
  deliver();
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kRelease, .call = 1}), "more for 'own' than");
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kAsk, .call = ~0ULL}), "it asks for");
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kGrant, .call = ~0ULL}), "it grants");
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kGrant}), "it grants 0");
  EXPECT_EQ(server.budget.granted(), 0);
}

TEST_F(ProtocolGrants, AreNotAskedOfAPeerThatIsClosing) {
  open();
  queue("own", large);
  server.protocol.say_goodbye({ErrorKind::kOther, "closed"}, now, server.effects);
  to_server();
  EXPECT_EQ(server.count_heard(FrameKind::kAsk), 1);
  EXPECT_EQ(server.budget.granted(), 0);
}

TEST_F(ProtocolGrants, AreUnknownToAPeerWithoutTheFeature) {
  features = 0;
  open();
  EXPECT_NE(call("own", large), 0);
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("own"));
  EXPECT_EQ(client.count_heard(FrameKind::kFunctions) + server.count_heard(FrameKind::kAsk), 0);
  EXPECT_CONTAINS(refusal_of({.kind = FrameKind::kAsk, .call = 1}), "was not agreed on");
}

class SharedQueues : public ProtocolGrants {
 protected:
  void send_large_then_small(std::string_view first, std::string_view second) {
    queue(first, large);
    queue(second, {});
  }
  /// After it, a large call to `function` needs no ask, and finds the connection blocked.
  void warm_up(std::string_view function) {
    open();
    queue(function, large);
    deliver();
    reply(0);
    deliver();
    client.capacity = 1000;
  }
  void unblock() {
    client.capacity = kAllBytes;
    deliver();
  }
};

TEST_F(SharedQueues, KeepTheirOrderBehindALongMessageThatOthersPass) {
  warm_up("set");
  send_large_then_small("set", "get");
  call("own");
  unblock();
  EXPECT_THAT(served_functions(), ElementsAre("set", "own", "set", "get"));
}

TEST_F(SharedQueues, KeepTheirOrderBehindACallThatWaitsForItsGrant) {
  open();
  rival_asks("set", kTotal);
  send_large_then_small("set", "get");
  call("own");
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("own"));
  rival_leaves();
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("own", "set", "get"));
}

TEST_F(SharedQueues, KeepTheOrderOfCallsFromBeforeTheLink) {
  send_large_then_small("set", "get");
  open();
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("set", "get"));
}

TEST_F(SharedQueues, KeepTheOrderOfCallsFromBeforeTheyWereListed) {
  warm_up("late");
  send_large_then_small("late", "later");
  server.protocol.list_functions(
      server.functions.add(std::array{ListedFunction{"late"}, ListedFunction{"later"}}));
  to_client();
  call("later");
  unblock();
  EXPECT_THAT(served_functions(), ElementsAre("late", "late", "later", "later"));
}

TEST_F(SharedQueues, KeepTheirOrderWhileTheFramesThatListThemArrive) {
  warm_up("late");
  send_large_then_small("late", "later");
  const std::vector<FunctionList::Change> changes = server.functions.add(
      std::array{ListedFunction{"late"}, ListedFunction{"pairs", 2}, ListedFunction{"later"}});
  server.protocol.list_functions(std::span(changes).first(1));
  to_client();
  unblock();
  EXPECT_THAT(served_functions(), ElementsAre("late", "late", "later"));
  EXPECT_EQ(server.functions.find("pairs").min_calls, 2U);
  EXPECT_EQ(server.functions.find("later").min_calls, 1U);
}

TEST_F(SharedQueues, StartALongMessageAgainIfItFallsBehindAnother) {
  warm_up("own");
  client.capacity = kAllBytes;
  queue("set", large);
  deliver();
  reply(1);
  deliver();
  client.capacity = 1000;
  queue("own", large);
  queue("set", large);
  to_server();
  while (server.count_heard(FrameKind::kLongRequest) < 4) to_server();
  server.protocol.list_functions(
      server.functions.add(std::array{ListedFunction{"own"}, ListedFunction{"set"}}));
  to_client();
  unblock();
  EXPECT_EQ(server.count_heard(FrameKind::kAbort), 1);
  EXPECT_THAT(served_functions(), ElementsAre("own", "set", "own", "set"));
  EXPECT_TRUE(server.served.back().message.body == large);
}

TEST_F(SharedQueues, MoveOnWhenTheCallAheadIsCancelledOrPassedByPriority) {
  open();
  rival_asks("set", kTotal);
  const CallId blocked = queue("set", large);
  call("get", "usual");
  call("get", "urgent", {.priority = 1});
  deliver();
  ASSERT_EQ(server.served.size(), 1);
  EXPECT_EQ(server.served[0].message.body, "urgent");
  cancel(blocked);
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("get", "get"));
}

}  // namespace
}  // namespace oxcart::rpc
