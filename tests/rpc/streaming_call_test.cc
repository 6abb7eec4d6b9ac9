// Streaming calls between real nodes.

#include <array>
#include <optional>

#include "relay.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

/// Nothing after the last.
std::optional<Message> next_item(const ItemReader& reader) {
  reader.wait();
  return reader.take();
}

std::string item_block(unsigned index) {
  return noise(index % 100 == 7 ? 600'000 : index * 31, index + 1);
}

/// Sends items as fast as the window lets it.
void produce(Request& request, unsigned count) {
  for (unsigned index = 0; index < count; ++index) {
    ASSERT_TRUE(eventually([&] { return !request.item_flow().is_paused(); }));
    const std::string block = item_block(index);
    const std::array<std::string_view, 1> blocks{block};
    request.send_item({"schema", std::to_string(index), blocks});
  }
}

void consume(const ItemReader& reader, unsigned count) {
  for (unsigned index = 0; index < count; ++index) {
    const std::optional<Message> item = next_item(reader);
    ASSERT_TRUE(item) << index;
    ASSERT_EQ(item->body, std::to_string(index));
    ASSERT_EQ(*item->schema, "schema");
    ASSERT_TRUE(view(item->blocks.at(0)) == item_block(index)) << index;
  }
}

class StreamingCalls : public OverEachTransport {
 protected:
  ItemReader stream(Duration timeout = kLongTimeout, std::string_view to = "server") {
    return client.stream(to, "f", {}, timeout);
  }

  TestNode server{options("server", {.max_message_bytes = 1 << 20})};
  TestNode client{options("client")};
};
INSTANTIATE_FOR_EACH_TRANSPORT(StreamingCalls);

TEST_P(StreamingCalls, GiveEachItemInOrderAndThenTheirError) {
  link(client, server);
  const ItemReader reader = stream();
  const std::jthread producer([&] {
    const auto request = server.inbox->take();
    EXPECT_EQ(request->mode(), CallMode::kStream);
    produce(*request, 300);
    request->fail(Error::remote("T", "m", "tb"));
  });
  consume(reader, 300);
  EXPECT_FALSE(next_item(reader));
  EXPECT_EQ(failure_of(reader.call()).traceback(), "tb");
}

TEST_P(StreamingCalls, PauseTheirProducerUntilAQuarterOfTheWindowIsTaken) {
  link(client, server);
  const ItemReader reader = stream();
  const auto request = server.inbox->take();
  for (int i = 0; i < 128; ++i) request->send_item({});
  EXPECT_THROW(request->send_item({}), std::logic_error);
  for (int i = 0; i < 31; ++i) ASSERT_TRUE(next_item(reader));
  EXPECT_EQ(client.ask("server", "others go on"), "others go on");
  EXPECT_TRUE(request->item_flow().is_paused());

  const int resumptions = server.inbox->resumptions;
  ASSERT_TRUE(next_item(reader));
  EXPECT_TRUE(eventually([&] { return server.inbox->resumptions > resumptions; }));
  EXPECT_FALSE(request->item_flow().is_paused());
}

TEST_P(StreamingCalls, TimeOutOnlyWhileTheirReaderWaits) {
  link(client, server);
  const ItemReader reader = stream(2ms);
  const auto request = server.inbox->take();
  // A later call with the same timeout has expired, so the stream has outlived its own.
  EXPECT_EQ(failure_of(client.submit("nobody", "f", {}, 2ms)).kind(), ErrorKind::kTimeout);
  request->send_item(text("late"));
  ASSERT_TRUE(eventually([&] { return reader.is_ready(); }));
  EXPECT_EQ(next_item(reader).value().body, "late");

  EXPECT_FALSE(next_item(reader));
  EXPECT_CONTAINS(failure_of(reader.call()).what(), "timed out waiting for its next item");
  EXPECT_TRUE(
      eventually([&] { return request->status(Clock::now()) == Request::Status::kExpired; }));
}

TEST_P(StreamingCalls, DoNotEndAWaitForTheirCallWithAnItem) {
  link(client, server);
  const ItemReader reader = stream();
  const auto request = server.inbox->take();
  // The interrupt runs within the wait.
  static Request* producer = nullptr;
  static int turns = 0;
  producer = request.get();
  turns = 0;
  EXPECT_TRUE(reader.call().wait(Clock::now() + kLongTimeout, [] {
    if (++turns == 1) producer->send_item({});
    if (turns == 2) producer->reply({});
  }));
  EXPECT_TRUE(reader.call().done());
}

TEST_P(StreamingCalls, CallBackOnceForAnItemAndForTheirEnd) {
  link(client, server);
  const ItemReader reader = stream();
  const auto request = server.inbox->take();
  const auto count = std::make_shared<std::atomic<int>>(0);
  const auto callback = [count] { ++*count; };
  reader.on_ready(callback);
  EXPECT_EQ(*count, 0);
  request->send_item({});
  request->send_item({});
  ASSERT_TRUE(eventually([&] { return *count == 1; }));
  reader.on_ready(callback);
  EXPECT_EQ(*count, 2);

  ASSERT_TRUE(next_item(reader) && next_item(reader));
  reader.on_ready(callback);
  EXPECT_EQ(*count, 2);
  request->reply({});
  EXPECT_TRUE(eventually([&] { return *count == 3; }));
}

TEST_P(StreamingCalls, DropTheirItemsAndAbandonTheirRequestWhenClosed) {
  link(client, server);
  const ItemReader reader = stream();
  const auto request = server.inbox->take();
  request->send_item({});
  reader.wait();
  reader.close();
  EXPECT_FALSE(next_item(reader));
  EXPECT_EQ(failure_of(reader.call()).kind(), ErrorKind::kCancelled);
  EXPECT_TRUE(
      eventually([&] { return request->status(Clock::now()) == Request::Status::kCancelled; }));
}

TEST_P(StreamingCalls, KeepTheItemsThatCameBeforeTheirServerClosed) {
  link(client, server);
  const ItemReader reader = stream();
  const auto request = server.inbox->take();
  produce(*request, 5);
  server.stop();
  EXPECT_EQ(failure_of(reader.call()).kind(), ErrorKind::kPeerLost);
  consume(reader, 5);
  EXPECT_FALSE(next_item(reader));
}

TEST_P(StreamingCalls, EndWithAnItemThatIsPastTheLimit) {
  link(client, server);
  const ItemReader reader = stream();
  const auto request = server.inbox->take();
  produce(*request, 1);
  request->send_item(text(noise((1 << 20) + 1)));
  EXPECT_TRUE(request->answered());
  consume(reader, 1);
  EXPECT_FALSE(next_item(reader));
  EXPECT_CONTAINS(failure_of(reader.call()).what(), "past max_message_bytes");
}

TEST_P(StreamingCalls, MoveFromAGlobToItsMatchWhileTheirReaderWaits) {
  const ItemReader reader = stream(kLongTimeout, "serv*");
  const std::jthread consumer([&] { consume(reader, 200); });
  link(client, server);
  produce(*server.inbox->take(), 200);
}

TEST_P(StreamingCalls, TimeOutInAGlobThatHasNoMatch) {
  const ItemReader reader = stream(2ms, "nobody-*");
  EXPECT_FALSE(next_item(reader));
  const Error error = failure_of(reader.call());
  EXPECT_EQ(error.kind(), ErrorKind::kTimeout);
  EXPECT_FALSE(error.may_have_run());
}

class CutStreamingCalls : public StreamingCalls {};
INSTANTIATE_FOR(CutStreamingCalls, "tcp", "tcp_token");

TEST_P(CutStreamingCalls, LoseRepeatAndReorderNothing) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): failures must repeat.
  const Relay relay(server.listen(any_address()),
                    // NOLINTNEXTLINE(bugprone-random-generator-seed)
                    [random = std::minstd_rand(4)]() mutable { return 1 + random() % 400'000; });
  client.connect(relay.address());
  const ItemReader reader = stream();
  const std::jthread producer([&] {
    const auto request = server.inbox->take();
    produce(*request, 300);
    request->reply({});
  });
  consume(reader, 300);
  EXPECT_FALSE(next_item(reader));
  EXPECT_NO_THROW(reply_to(reader.call()));
  EXPECT_TRUE(eventually([&] { return client.link("server").value_or(LinkStats{}).resumes >= 5; }));
}

}  // namespace
}  // namespace oxcart::rpc
