// Calls, credit and lanes, over a connection that lasts.

#include <gmock/gmock.h>

#include "protocol_pair.h"

namespace oxcart::rpc {
namespace {

using testing::ElementsAre;

class Protocols : public testing::Test, public ProtocolPair {};

TEST_F(Protocols, MatchAnswersToCallsAndAcknowledgeInThem) {
  open();
  call("f", "one");
  const CallId second = call("g", "two");
  deliver();
  EXPECT_TRUE(client.protocol.is_busy() && server.protocol.is_busy());
  reply(1, "TWO");
  to_client();
  EXPECT_EQ(client.heard.back().call, second);
  EXPECT_EQ(client.heard.back().ack, client.protocol.traffic().bytes_sent);
  server.protocol.fail(server.served[0].arrival.request, {ErrorKind::kNoSuchFunction, "no f"}, 0,
                       now);
  reply(0, "a second answer");
  deliver();
  ASSERT_EQ(client.effects.ended.size(), 2);
  EXPECT_EQ(client.result(0), "TWO");
  EXPECT_EQ(client.error(1).kind(), ErrorKind::kNoSuchFunction);
  EXPECT_FALSE(client.protocol.is_busy() || server.protocol.is_busy());
}

TEST_F(Protocols, SendABareAcknowledgementAfterAWindowOfBytes) {
  open();
  call("f", noise(3000));
  to_server();
  EXPECT_EQ(to_client(), 0);
  call("g", noise(1000));
  deliver();
  EXPECT_EQ(client.heard.back().kind, FrameKind::kAck);
  EXPECT_EQ(client.heard.back().ack, client.protocol.traffic().bytes_sent);
}

TEST_F(Protocols, GiveCreditPerFunctionAndReturnItWithTheAnswer) {
  open();
  EXPECT_NE(call("f", payload), 0);
  EXPECT_EQ(call("f", payload + "x"), 0);
  EXPECT_NE(call("f", payload), 0);
  EXPECT_EQ(call("f"), 0);
  EXPECT_NE(call("large", noise(10'000)), 0);
  EXPECT_EQ(call("large"), 0);
  EXPECT_CONTAINS(thrown<Error>([&] { call("g", noise(10'001)); }), "max_message_bytes");
  deliver();
  reply(0);
  OutgoingCalls::WaiterId turn = 0;
  const CallTerms waiter{"f", 0, kNever, 0};
  EXPECT_FALSE(calls().begin(waiter, std::make_shared<CallState>(), turn));
  EXPECT_FALSE(client.effects.credit_returned);
  deliver();
  EXPECT_TRUE(client.effects.credit_returned);
  calls().leave(waiter, turn);
  EXPECT_NE(call("f", payload), 0);
  deliver();
  EXPECT_EQ(server.served.size(), 4);
}

TEST_F(Protocols, ServeWaitersForCreditByPriorityAndThenAge) {
  open();
  call("f", noise(4000));
  const std::vector<CallTerms> waiters{
      {"f", 0, kNever, 0}, {"f", 0, kNever, 0}, {"f", 0, kNever, 5}};
  std::vector<OutgoingCalls::WaiterId> turns(waiters.size());
  const auto is_admitted = [&](std::size_t i) {
    if (!calls().begin(waiters[i], std::make_shared<CallState>(), turns[i])) return false;
    calls().leave(waiters[i], turns[i]);
    return true;
  };
  for (const std::size_t i : {0, 1, 2}) EXPECT_FALSE(is_admitted(i));
  deliver();
  reply(0);
  deliver();
  EXPECT_EQ(call("f"), 0);
  EXPECT_FALSE(is_admitted(0));
  EXPECT_TRUE(is_admitted(2));
  EXPECT_FALSE(is_admitted(1));
  EXPECT_TRUE(is_admitted(0));
  EXPECT_TRUE(is_admitted(1));
}

TEST_F(Protocols, PauseAFlowWhileItsUnreadAnswersFillTheWindow) {
  open();
  for (const char* function : {"f", "f", "f", "g"}) call(function);
  deliver();
  const Flow& flow = *server.served.at(0).arrival.flow;
  reply(0, noise(9000));
  reply(1, noise(9000));
  EXPECT_FALSE(flow.is_paused());
  reply(2, "x");
  EXPECT_TRUE(flow.is_paused());
  EXPECT_FALSE(server.served.at(3).arrival.flow->is_paused());
  to_client();
  EXPECT_TRUE(flow.is_paused());
  EXPECT_FALSE(server.effects.flows_resumed);
  to_server();
  EXPECT_FALSE(flow.is_paused());
  EXPECT_TRUE(server.effects.flows_resumed);
}

TEST_F(Protocols, SendTheBacklogInOrderWithinASmallerWindow) {
  call("f", payload);
  call("f", "second");
  call("g", "third");
  call("h", noise(5000));
  call("urgent", {}, {.priority = 1});
  agreed = {.max_message_bytes = 1000, .max_queued_bytes = 2000};
  open();
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("urgent", "f", "g"));
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kEncode);
  EXPECT_FALSE(client.error(0).may_have_run());
  reply(1);
  deliver();
  EXPECT_EQ(server.served.at(3).message.body, "second");
}

TEST_F(Protocols, ExpireACallOnItsDeadlineAndNotBefore) {
  open();
  call("f", {}, {.deadline = now + 5s});
  call("f", {}, {.deadline = now + 9s});
  EXPECT_EQ(expire(now + 5s - 1ns), now + 5s);
  EXPECT_TRUE(client.effects.ended.empty());
  EXPECT_EQ(expire(now + 5s), now + 9s);
  ASSERT_EQ(client.effects.ended.size(), 1);
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kTimeout);
  EXPECT_TRUE(client.error(0).may_have_run());
  deliver();
  EXPECT_EQ(server.effects.calls_abandoned, 1);
  EXPECT_TRUE(server.served.at(0).abandoned.load());
  EXPECT_FALSE(server.served.at(1).abandoned.load());
}

TEST_F(Protocols, SendTheTimeLeftSoThatClocksNeedNotAgree) {
  call("f", {}, {.deadline = now + 5s});
  call("g");
  call("h", {}, {.deadline = now + 1s});
  now += 2s;
  open();
  now = TimePoint(7s);
  deliver();
  EXPECT_EQ(server.served.at(0).arrival.deadline, now + 3s);
  EXPECT_EQ(server.served.at(1).arrival.deadline, kNever);
  EXPECT_EQ(server.served.at(2).arrival.deadline, now);
}

TEST_F(Protocols, NeverSendACallThatEndedInTheBacklog) {
  call("f", payload, {.deadline = now});
  cancel(call("f", payload));
  EXPECT_EQ(expire(now, "refused"), kNever);
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kCancelled);
  EXPECT_CONTAINS(client.error(1).what(), "waiting for a link to 'server' (refused)");
  EXPECT_FALSE(client.error(0).may_have_run() || client.error(1).may_have_run());
  open();
  EXPECT_EQ(to_server(), 0);
  EXPECT_TRUE(calls().is_idle());
}

TEST_F(Protocols, KeepACancelledCallsCreditUntilItsAnswer) {
  open();
  const CallId id = call("f", noise(4000));
  to_server();
  cancel(id);
  cancel(id);
  EXPECT_EQ(call("f"), 0);
  reply(0);  // It crosses the cancellation.
  deliver();
  EXPECT_EQ(server.count_heard(FrameKind::kCancel), 1);
  EXPECT_EQ(client.effects.ended.size(), 1);
  EXPECT_TRUE(client.error(0).may_have_run());
  EXPECT_NE(call("f"), 0);
}

TEST_F(Protocols, CountTheLoadOfOtherCallersForAWhile) {
  open();
  call("f");
  call("f");
  deliver();
  reply(0, {}, 5);
  deliver();
  EXPECT_EQ(client.protocol.load(now), 5);
  EXPECT_EQ(client.protocol.load(now + 1s), 1);
}

class WideProtocols : public testing::Test, public ProtocolPair {
 protected:
  WideProtocols() : ProtocolPair(Limits()) {
    open();
    client.capacity = server.capacity = 64 << 10;
  }

  const std::string long_body = noise(6 * kMaxContentBytes + 1);
};

TEST_F(WideProtocols, SendARepeatedSchemaOnceEvenWhenSlotsCollide) {
  std::vector<std::string> schemas{"schema", "schema"};
  for (int i = 0; i < 1000; ++i) schemas.push_back(std::to_string(i % 400));
  schemas.insert(schemas.end(), {"", noise(SchemaTable::kMaxSchemaBytes + 1)});
  for (const std::string& schema : schemas) call("f", {}, {.schema = schema});
  deliver();
  EXPECT_EQ(server.heard.at(1).schema_bytes, 6);
  EXPECT_EQ(server.heard.at(2).schema_bytes, 0);
  for (std::size_t i = 0; i < schemas.size(); ++i) {
    ASSERT_EQ(*server.served.at(i).message.schema, schemas[i]);
  }
}

TEST_F(WideProtocols, LetASmallCallPassALongOne) {
  call("long", long_body);
  call("small");
  std::size_t bytes_ahead = 0;
  while (server.served.empty() && bytes_ahead < long_body.size()) bytes_ahead += to_server(1024);
  EXPECT_LT(bytes_ahead, 3 * kMaxContentBytes + 4096);
  deliver();
  EXPECT_THAT(served_functions(), ElementsAre("small", "long"));
  EXPECT_TRUE(server.served.at(1).message.body == long_body);
}

TEST_F(WideProtocols, LetASmallAnswerPassALongOneOfTheSameFunction) {
  call("f");
  call("f");
  deliver();
  reply(0, long_body);
  reply(1, "small");
  deliver();
  EXPECT_EQ(client.result(0), "small");
  EXPECT_TRUE(client.result(1) == long_body);
}

TEST_F(WideProtocols, KeepTheOrderOfALaneButLetAHigherPriorityPass) {
  call("f", long_body);
  call("f", "second");
  call("f", "third");
  call("f", long_body + "urgent", {.priority = 1});
  deliver();
  ASSERT_EQ(server.served.size(), 4);
  EXPECT_TRUE(server.served[0].message.body == long_body + "urgent");
  EXPECT_TRUE(server.served[1].message.body == long_body);
  EXPECT_EQ(server.served[2].message.body, "second");
  EXPECT_EQ(server.served[3].message.body, "third");
}

TEST_F(WideProtocols, AbortALongRequestThatIsCancelledOnItsWay) {
  std::string lent = long_body;
  for (int round = 0; round <= kTransferSlots; ++round) {
    const CallId id = call("f", {}, {.lent = lent});
    cancel(id);
    client.protocol.copy_borrowed(id);
    EXPECT_FALSE(client.error(round).may_have_run());
    deliver();
  }
  EXPECT_EQ(server.count_heard(FrameKind::kAbort), kTransferSlots + 1);
  EXPECT_TRUE(server.served.empty() && calls().is_idle());
  call("f", long_body);
  deliver();
  EXPECT_TRUE(server.served.at(0).message.body == long_body);
}

TEST_F(WideProtocols, HoldLongMessagesBackWhileEveryTransferSlotIsTaken) {
  const std::string_view body = std::string_view(long_body).substr(0, kMaxContentBytes + 1);
  for (int i = 0; i < kTransferSlots + 8; ++i) call(std::to_string(i), {}, {.lent = body});
  deliver();
  EXPECT_EQ(server.served.size(), kTransferSlots + 8);
}

TEST_F(WideProtocols, CopyWhatWasLentWhenTheLoanEnds) {
  std::string lent = noise(100'000);
  const CallId id = call("f", {}, {.lent = lent});
  cancel(id);
  client.protocol.copy_borrowed(id);
  std::ranges::fill(lent, '!');
  cut();
  open();
  deliver();
  EXPECT_TRUE(view(server.served.at(0).message.blocks.at(0)) == noise(100'000));
}

}  // namespace
}  // namespace oxcart::rpc
