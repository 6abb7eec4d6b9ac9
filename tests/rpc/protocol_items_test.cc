// Streaming calls and the calls of sessions, on a fake clock.

#include <gmock/gmock.h>

#include "protocol_pair.h"

namespace oxcart::rpc {
namespace {

struct PairWithModes : ProtocolPair {
  PairWithModes() : ProtocolPair(Limits{}) { features = kFeatureStreams; }

  CallId stream(std::string_view function = "f") {
    const CallId id = call(function, {}, {.mode = CallMode::kStream});
    deliver();
    return id;
  }

  bool is_paused(std::size_t index) const {
    return server.served.at(index).arrival.items->is_paused();
  }

  /// Returns how many items went.
  int fill_window(std::size_t index, std::string_view body = {}) {
    int count = 0;
    for (; !is_paused(index) && count < 1000; ++count) send_item(index, body);
    deliver();
    return count;
  }
};

class ProtocolItems : public testing::Test, public PairWithModes {
 protected:
  ProtocolItems() { open(); }
};

// Cuts after `offset` bytes, counted over both directions. Returns whether there were so many.
bool stream_with_a_cut(std::size_t offset, const std::string& second) {
  PairWithModes pair;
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
  const CallId id = pair.call("f", "go", {.mode = CallMode::kStream});
  carry(pair.client, pair.server);
  pair.send_item(0, "one", "schema");
  pair.send_item(0, second, "schema");
  carry(pair.server, pair.client);
  pair.calls().on_items_read(id, item_cost(9) + item_cost(6 + second.size()));
  carry(pair.client, pair.server);
  pair.send_item(0, "three", "schema");
  const int room = 128 - 1;  // So the two that were read count for nothing, whatever was cut.
  for (int i = 1; i < room; ++i) pair.send_item(0);
  EXPECT_FALSE(pair.is_paused(0));
  pair.send_item(0);
  EXPECT_TRUE(pair.is_paused(0));
  pair.reply(0);
  pair.deliver();

  const std::vector<Message>& items = pair.client.items;
  EXPECT_EQ(items.size(), 3 + room);
  EXPECT_EQ(items.at(0).body, "one");
  EXPECT_TRUE(items.at(1).body == second);
  EXPECT_EQ(items.at(2).body, "three");
  EXPECT_EQ(*items.at(2).schema, "schema");
  EXPECT_EQ(pair.server.served.size(), 1);
  EXPECT_EQ(pair.client.effects.ended.size(), 1);
  EXPECT_EQ(pair.client.result(0), "");
  return was_cut;
}

TEST(ResumingItems, GoesOnFromEveryByteOfAStream) {
  std::size_t offset = 0;
  for (; stream_with_a_cut(offset, "two"); ++offset) ASSERT_FALSE(HasFailure()) << offset;
  EXPECT_GT(offset, 4 * sizeof(FrameHeader));
}

TEST(ResumingItems, GoesOnFromEveryByteOfTheHeadersOfALongItem) {
  const std::string body = noise(kMaxContentBytes + 10);
  for (const std::size_t start : {std::size_t{120}, kMaxContentBytes + 230}) {
    for (std::size_t offset = start; offset < start + 130; ++offset) {
      ASSERT_TRUE(stream_with_a_cut(offset, body) && !HasFailure()) << offset;
    }
  }
}

TEST_F(ProtocolItems, AndTheirEndWaitForALongOneButOtherCallsDoNot) {
  stream();
  stream();
  call("f");
  deliver();
  const std::string body = noise(8 * kMaxContentBytes);
  server.capacity = 1000;
  send_item(0, body);
  send_item(0, "after");
  server.protocol.fail(server.served[0].arrival.request, Error::remote("T", "m", "tb"), 0, now);
  send_item(1, "other");
  reply(2, "plain");
  server.capacity = kAllBytes;
  deliver();

  ASSERT_EQ(client.items.size(), 3);
  EXPECT_EQ(client.items[0].body, "other");
  EXPECT_TRUE(client.items[1].body == body);
  EXPECT_EQ(client.items[2].body, "after");
  EXPECT_EQ(client.result(0), "plain");
  EXPECT_EQ(client.error(1).traceback(), "tb");
}

TEST_F(ProtocolItems, FillAWindowByTheirSizeAndNumber) {
  const std::vector<std::pair<std::size_t, int>> cases{
      {0, 128}, {8192, 64}, {248 << 10, 4}, {(504 << 10) - 1, 3}, {504 << 10, 2}, {2 << 20, 2}};
  for (const auto& [size, count] : cases) {
    stream();
    client.items.clear();
    EXPECT_EQ(fill_window(server.served.size() - 1, noise(size)), count) << size;
    EXPECT_EQ(client.items.size(), count);
  }
}

TEST_F(ProtocolItems, PauseOnlyTheirOwnCallUntilTheyAreRead) {
  const CallId id = stream();
  stream();
  fill_window(0);
  client.protocol.tick(now += 5s, client.effects);  // An acknowledgement is not enough.
  deliver();
  EXPECT_TRUE(is_paused(0));
  EXPECT_FALSE(is_paused(1));
  EXPECT_FALSE(server.served[0].arrival.flow->is_paused());

  server.effects = {};
  calls().on_items_read(id, 5 * item_cost(0));
  deliver();
  EXPECT_TRUE(server.effects.flows_resumed);
  EXPECT_EQ(fill_window(0), 5);
}

TEST_F(ProtocolItems, ThatCrossACancellationAreDroppedButTheirSchemasAreKept) {
  const CallId id = stream();
  stream();
  send_item(0, "crosses", "schema");
  cancel(id);
  deliver();
  send_item(0, "late");
  calls().on_items_read(id, item_cost(0));
  send_item(1, "kept", "schema");
  deliver();

  EXPECT_TRUE(server.served[0].abandoned);
  EXPECT_EQ(client.count_heard(FrameKind::kItem), 2);
  EXPECT_EQ(server.count_heard(FrameKind::kItemsRead), 0);
  ASSERT_EQ(client.items.size(), 1);
  EXPECT_EQ(*client.items[0].schema, "schema");
  reply(0);
  reply(1);
  deliver();
  EXPECT_TRUE(calls().is_idle());
  EXPECT_EQ(client.effects.ended.size(), 2);
}

TEST_F(ProtocolItems, MayBeReportedAsReadWhileTheirEndIsOnItsWay) {
  const CallId id = stream();
  send_item(0);
  deliver();
  reply(0, "end");
  calls().on_items_read(id, item_cost(0));
  deliver();
  EXPECT_EQ(server.count_heard(FrameKind::kItemsRead), 1);
  EXPECT_EQ(client.result(0), "end");
}

TEST_F(ProtocolItems, HaveATimeoutOnlyWhileTheirReaderWaits) {
  const CallId id = call("f", {}, {.deadline = now + 1s, .mode = CallMode::kStream});
  deliver();
  EXPECT_EQ(server.served.at(0).arrival.deadline, kNever);
  EXPECT_EQ(expire(now + 1h), kNever);

  EXPECT_TRUE(calls().await_item(id, 0, now + 1s));
  EXPECT_EQ(expire(now), now + 1s);
  send_item(0);
  deliver();
  EXPECT_EQ(expire(now + 1h), kNever);
  EXPECT_TRUE(calls().await_item(id, 0, now + 1s));  // The item came as the wait began.
  EXPECT_EQ(expire(now + 1h), kNever);
  ASSERT_TRUE(client.effects.ended.empty());

  calls().await_item(id, 1, now + 2s);
  expire(now + 2s);
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kTimeout);
  EXPECT_CONTAINS(client.error(0).what(), "timed out waiting for its next item");
  deliver();
  EXPECT_EQ(server.protocol.why_abandoned(server.served[0].arrival.request),
            Request::Status::kExpired);
}

TEST_F(ProtocolItems, ThatFlowDoNotMakeTheirReplicaLookStuck) {
  const CallId id = stream();
  EXPECT_TRUE(calls().as_replica("f", now + 1h).is_overdue);
  send_item(0);
  deliver();
  EXPECT_FALSE(calls().as_replica("f", now + 1h).is_overdue);
  cancel(id);
  EXPECT_EQ(calls().as_replica("f", now).failure_rate, 0);
  stream();
  EXPECT_TRUE(calls().as_replica("f", now + 1h).is_overdue);
}

TEST_F(ProtocolItems, OfAnEndedStreamNeverReachTheNextOne) {
  stream();
  server.protocol.end("it went wrong", server.effects);
  deliver();
  open();
  send_item(0, "stale");
  deliver();
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kPeerLost);
  EXPECT_TRUE(client.error(0).may_have_run());
  EXPECT_EQ(client.count_heard(FrameKind::kItem), 0);
}

TEST(ProtocolModes, NeedAPeerThatHasThem) {
  ProtocolPair pair;
  // The first waits for the link, so that the other end's features are unknown as it begins.
  pair.call("f", {}, {.mode = CallMode::kStream});
  pair.open();
  pair.call("f", {}, {.mode = CallMode::kOpen});
  pair.call("g");
  pair.deliver();
  for (const std::size_t index : {0, 1}) {
    EXPECT_EQ(pair.client.error(index).kind(), ErrorKind::kOther);
    EXPECT_FALSE(pair.client.error(index).may_have_run());
    EXPECT_CONTAINS(pair.client.error(index).what(), "older release of Oxcart");
  }
  EXPECT_THAT(pair.served_functions(), testing::ElementsAre("g"));
  EXPECT_EQ(pair.calls().size(), 1);
}

TEST(ProtocolModes, InSessionOutlastsACutButNotItsStream) {
  PairWithModes pair;
  EXPECT_EQ(pair.client.protocol.life(), 0);
  pair.open();
  pair.cut();
  EXPECT_EQ(pair.client.protocol.life(), 1);
  pair.call("resumed", {}, {.mode = CallMode::kInSession});
  pair.open();
  pair.deliver();
  EXPECT_EQ(pair.server.served.at(0).arrival.mode, CallMode::kInSession);
  pair.reply(0);
  pair.deliver();

  pair.cut();
  pair.call("bound", {}, {.mode = CallMode::kInSession});
  pair.call("free", {}, {.mode = CallMode::kOpen});
  pair.client.protocol.end("it has restarted", pair.client.effects);
  EXPECT_EQ(pair.client.protocol.life(), 0);
  pair.open();
  pair.deliver();
  EXPECT_EQ(pair.client.protocol.life(), 2);
  EXPECT_EQ(pair.client.error(1).kind(), ErrorKind::kPeerLost);
  EXPECT_FALSE(pair.client.error(1).may_have_run());
  EXPECT_THAT(pair.served_functions(), testing::ElementsAre("resumed", "free"));
}

}  // namespace
}  // namespace oxcart::rpc
