// Calls between two linked nodes, over each transport, with and without a token.

#include <algorithm>
#include <array>
#include <cstdint>

#include "test_node.h"

namespace oxcart::rpc {
namespace {

class Calls : public OverEachTransport {
 protected:
  void SetUp() override { link(client, server); }

  TestNode server{options("server")};
  TestNode client{options("client")};
};
INSTANTIATE_WITH_AND_WITHOUT_TOKEN(Calls);

TEST_P(Calls, GoBothWays) {
  EXPECT_EQ(client.ask("server", "ping"), "ping");
  EXPECT_EQ(server.ask("client", ""), "");
  EXPECT_EQ(client.stats().links.at("server").transport, transport());
  EXPECT_EQ(server.stats().links.at("client").transport, transport());
  EXPECT_EQ(client.stats().links.at("server").authenticated, has_token());
  EXPECT_EQ(server.stats().links.at("client").authenticated, has_token());
}

TEST_P(Calls, CarrySchemaBodyAndAlignedBlocks) {
  const std::string large = noise(300'000);
  const std::array<std::string_view, 3> blocks{"abc", "", large};
  for (int repeat = 0; repeat < 2; ++repeat) {
    const Message reply = client.call("server", "echo", {"schema", "body", blocks}, kLongTimeout);
    EXPECT_EQ(*reply.schema, "schema");
    EXPECT_EQ(reply.body, "body");
    ASSERT_EQ(reply.blocks.size(), blocks.size());
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      EXPECT_TRUE(view(reply.blocks[i]) == blocks[i]);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(reply.blocks[i].data.get()) % 64, 0);
    }
  }
}

TEST_P(Calls, CarryLargeMessagesBothWaysAtOnce) {
  const std::string body = noise(1 << 20, 1);
  const std::string block = noise((12 << 20) + 1, 2);
  const std::array<std::string_view, 1> blocks{block};
  const Future other = server.submit("client", "echo", {{}, body, blocks}, kLongTimeout);
  const Message reply = client.call("server", "echo", {{}, body, blocks}, kLongTimeout);
  for (const Message* message : {&reply, static_cast<const Message*>(&reply_to(other))}) {
    EXPECT_TRUE(message->body == body);
    EXPECT_TRUE(view(message->blocks.at(0)) == block);
  }
}

TEST_P(Calls, CaptureTheirBytesBeforeSubmitReturns) {
  const std::string original = noise(6 << 20);
  std::string bytes = original;
  const std::array<std::string_view, 1> blocks{bytes};
  const Future future = client.submit("server", "echo", {{}, bytes, blocks}, kLongTimeout);
  std::ranges::fill(bytes, 0);
  EXPECT_TRUE(reply_to(future).body == original);
  EXPECT_TRUE(view(reply_to(future).blocks.at(0)) == original);
}

TEST_P(Calls, LeaveReceivedBlocksValidPastBothNodes) {
  const std::string bytes = noise(100'000);
  const std::array<std::string_view, 1> blocks{bytes};
  const Message reply = client.call("server", "echo", {{}, {}, blocks}, kLongTimeout);
  server.stop();
  client.stop();
  EXPECT_TRUE(view(reply.blocks.at(0)) == bytes);
}

TEST_P(Calls, ArriveInOrderAndMayBeAnsweredInAny) {
  constexpr int kCount = 4500;  // Enough for bare acknowledgements.
  std::vector<Future> futures;
  std::vector<std::unique_ptr<Request>> requests;
  futures.reserve(kCount);
  for (int i = 0; i < kCount; ++i) {
    futures.push_back(client.submit("server", "hold", text(std::to_string(i)), kLongTimeout));
  }
  for (int i = 0; i < kCount; ++i) {
    ASSERT_EQ(requests.emplace_back(server.inbox->take())->message().body, std::to_string(i));
  }
  EXPECT_EQ(requests.front()->caller(), "client");
  EXPECT_EQ(client.stats().links.at("server").calls_in_flight, kCount);
  for (int i = kCount - 1; i >= 0; --i) echo(*requests[i]);
  for (int i = 0; i < kCount; ++i) ASSERT_EQ(reply_to(futures[i]).body, std::to_string(i));
  EXPECT_EQ(client.stats().links.at("server").calls_in_flight, 0);
}

TEST_P(Calls, ComeFromSeveralThreadsAtBothEnds) {
  std::vector<std::jthread> threads;
  threads.reserve(6);
  for (unsigned seed = 1; seed <= 6; ++seed) {
    threads.emplace_back([this, seed] {
      TestNode& from = seed % 2 == 0 ? client : server;
      const TestNode& to = seed % 2 == 0 ? server : client;
      for (unsigned i = 0; i < 100; ++i) {
        const std::string bytes = noise(i % 10 == 0 ? 100'000 + i : i, seed * 1000 + i);
        const std::array<std::string_view, 1> blocks{bytes};
        const std::string schema = std::to_string(i % 7);
        const Message reply = from.call(to.name(), "echo", {schema, bytes, blocks}, kLongTimeout);
        ASSERT_TRUE(*reply.schema == schema && reply.body == bytes);
        ASSERT_TRUE(view(reply.blocks.at(0)) == bytes);
      }
    });
  }
}

// The pauses move the duty to read between spinners, sleepers and the I/O threads. A wake-up lost
// on the way would leave a call unanswered.
TEST_P(Calls, ReachWorkersInEveryStateOfWaiting) {
  Signal work;
  std::atomic<bool> over{false};
  TestNode host(options("host"));
  host.inbox->on_held = [&] { host.notify_one(work); };
  link(client, host);
  const auto serve = [&] {
    for (std::uint32_t seen = work.epoch(); !over.load(); seen = work.epoch()) {
      if (const auto request = host.inbox->try_take()) {
        echo(*request);
      } else {
        host.wait(work, seen, kNever);
      }
    }
  };
  const auto ask = [&](unsigned seed) {
    std::minstd_rand random(seed);
    for (int i = 0; i < 120; ++i) {
      std::this_thread::sleep_for(1us * (1U << (random() % 13)));
      ASSERT_EQ(client.call("host", "work", text("x"), kLongTimeout).body, "x");
    }
  };
  const std::array workers{std::jthread(serve), std::jthread(serve)};
  {
    const std::array callers{std::jthread(ask, 1), std::jthread(ask, 2)};
  }
  over = true;
  host.notify_all(work);
}

TEST_P(Calls, RunCallbacksWithNobodyWaiting) {
  const Future future = client.submit("server", "hold", text("x"), kLongTimeout);
  std::atomic<int> runs{0};
  future.on_done([&] { ++runs; });
  const auto request = server.inbox->take();
  EXPECT_EQ(runs.load(), 0);
  echo(*request);
  ASSERT_TRUE(eventually([&] { return runs.load() == 1; }));
  future.on_done([&] { ++runs; });
  EXPECT_EQ(runs.load(), 2);
}

TEST_P(Calls, BringBackTheFirstAnswerOnly) {
  const Future future = client.submit("server", "hold", {}, kLongTimeout);
  const auto request = server.inbox->take();
  request->fail(Error::remote("ValueError", "bad", "line 3"));
  request->reply(text("too late"));
  const Error error = failure_of(future);
  EXPECT_EQ(error.kind(), ErrorKind::kRemote);
  EXPECT_EQ(error.type_name() + error.what() + error.traceback(), "ValueErrorbadline 3");
  EXPECT_EQ(client.ask("server", "next"), "next");
}

TEST_P(Calls, FailWhenTheServerDiscardsThem) {
  const Error error = failure_of(client.submit("server", "discard it", {}, kLongTimeout));
  EXPECT_CONTAINS(error.what(), "dropped the call without an answer");
  // The service reads the name after the request has gone.
  EXPECT_TRUE(eventually([&] { return server.inbox->last_function() == "discard it"; }));
}

TEST_P(Calls, TimeOutAndAreAbandoned) {
  const Future future = client.submit("server", "hold", {}, 20ms);
  const auto request = server.inbox->take();
  const Error error = failure_of(future);
  EXPECT_EQ(error.kind(), ErrorKind::kTimeout);
  EXPECT_TRUE(error.may_have_run());
  EXPECT_STREQ(error.what(), "the call to 'hold' on 'server' timed out waiting for its reply");
  EXPECT_TRUE(eventually([&] { return !request->wanted(request->arrival()); }));
  echo(*request);
  EXPECT_EQ(client.ask("server", "next"), "next");
}

TEST_P(Calls, StillTimeOutAfterANegativeTimeout) {
  for (const Duration timeout : {Duration::min(), Duration(-24h * 3650), Duration(1ms)}) {
    ASSERT_EQ(failure_of(client.submit("server", "hold", {}, timeout)).kind(), ErrorKind::kTimeout);
  }
}

TEST_P(Calls, CanBeCancelled) {
  const Future future = client.submit("server", "hold", {}, Duration::max());
  const auto request = server.inbox->take();
  EXPECT_TRUE(request->wanted(Clock::now()));
  EXPECT_FALSE(future.wait(Clock::now() + 1ms));
  EXPECT_FALSE(future.wait(TimePoint::min()));
  EXPECT_TRUE(future.cancel());
  EXPECT_FALSE(future.cancel());
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kCancelled);
  ASSERT_TRUE(eventually([&] { return server.inbox->abandonments.load() == 1; }));
  EXPECT_FALSE(request->wanted(Clock::now()));
  request->drop();
  EXPECT_TRUE(eventually([&] { return client.stats().links.at("server").calls_in_flight == 0; }));
}

TEST_P(Calls, NameTheirCallerByTheKeyThatItsDepartureGives) {
  client.submit("server", "hold", {}, kLongTimeout);
  const auto request = server.inbox->take();
  EXPECT_EQ(server.inbox->last_departed.load(), nullptr);
  client.stop();
  EXPECT_TRUE(eventually([&] { return server.inbox->last_departed == request->caller_key(); }));
}

void interrupt() { throw std::logic_error("interrupted"); }

TEST_P(Calls, AreCancelledByAnInterrupt) {
  EXPECT_THROW(client.call("server", "hold", {}, kLongTimeout, interrupt), std::logic_error);
  const auto request = server.inbox->take();
  EXPECT_TRUE(eventually([&] { return !request->wanted(request->arrival()); }));
}

TEST_P(Calls, WaitForCreditPerFunction) {
  TestNode small(options("small", {.max_queued_bytes = 25'000}));
  link(client, small);
  const std::string bytes = noise(10'000);
  client.submit("small", "hold", text(bytes), kLongTimeout);
  client.submit("small", "hold", text(bytes), kLongTimeout);
  try {
    client.submit("small", "hold", text(bytes), 5ms);
    ADD_FAILURE() << "a third call got credit";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::kOverloaded);
    EXPECT_FALSE(error.may_have_run());
  }
  EXPECT_EQ(client.ask("small", noise(50'000)).size(), 50'000);

  const std::jthread blocked([&] { client.submit("small", "hold", text(bytes), kLongTimeout); });
  const auto first = small.inbox->take();
  const auto second = small.inbox->take();
  EXPECT_EQ(small.inbox->try_take(), nullptr);
  first->reply({});
  EXPECT_TRUE(small.inbox->take()->message().body == bytes);
}

TEST_P(Calls, CanBeInterruptedWaitingForCreditOnABusyLink) {
  TestNode small(options("small", {.max_queued_bytes = 1}));
  link(client, small);
  client.submit("small", "hold", {}, Duration::max());
  const std::jthread traffic([&](const std::stop_token& token) {
    while (!token.stop_requested()) client.ask("small", "x");
  });
  EXPECT_THROW(client.submit("small", "hold", {}, kLongTimeout, interrupt), std::logic_error);
}

TEST_P(Calls, ObeyTheSmallerMessageLimit) {
  TestNode small(options("small", {.max_message_bytes = 1000}));
  link(client, small);
  EXPECT_EQ(client.ask("small", noise(1000)), noise(1000));
  EXPECT_CONTAINS(thrown<Error>([&] { client.ask("small", noise(1001)); }),
                  "1001 bytes is past max_message_bytes, which is 1000");

  const Future future = client.submit("small", "hold", {}, kLongTimeout);
  small.inbox->take()->reply(text(noise(1001)));
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kEncode);
  EXPECT_TRUE(failure_of(future).may_have_run());
}

TEST_P(Calls, AreNotStalledByKeptBlocks) {
  TestNode small(options("small", {.max_shared_bytes = 1 << 20}));
  link(client, small);
  std::vector<Message> kept;
  for (unsigned i = 0; i < 10; ++i) {
    const std::string bytes = noise(400'000, i + 1);
    const std::array<std::string_view, 1> blocks{bytes};
    kept.push_back(client.call("small", "echo", {{}, {}, blocks}, kLongTimeout));
  }
  for (unsigned i = 0; i < 10; ++i)
    EXPECT_TRUE(view(kept[i].blocks.at(0)) == noise(400'000, i + 1));
}

TEST_P(Calls, AreCountedAlikeAtBothEndsAndPastTheLink) {
  const Limits no_heartbeats{.dead_after = Duration::max()};
  TestNode caller(options("caller", no_heartbeats));
  TestNode callee(options("callee", no_heartbeats));
  // Each end opens with an acknowledgement, and the listener gives notice of its address.
  const std::uint64_t notice = 56 + 5 + link(caller, callee).size();
  ASSERT_TRUE(eventually([&] { return caller.stats().traffic.bytes_received == 56 + notice; }));
  const std::array<std::string_view, 1> blocks{"12345"};
  caller.call("callee", "echo", {"s", "bb", blocks}, kLongTimeout);
  constexpr std::uint64_t kReply = 56 + 1 + 16 + 2 + 5;
  EXPECT_EQ(caller.stats().traffic.bytes_sent, 56 + kReply + 4);
  EXPECT_EQ(caller.stats().traffic.bytes_received, 56 + notice + kReply);
  caller.stop();
  ASSERT_TRUE(eventually([&] { return callee.stats().links.empty(); }));
  EXPECT_EQ(callee.stats().traffic.bytes_received, 56 + kReply + 4 + 56);
  EXPECT_EQ(callee.stats().traffic.bytes_sent, 56 + notice + kReply);
}

TEST_P(Calls, FailAtBothEndsWhenOneCloses) {
  const Future to_server = client.submit("server", "hold", {}, kLongTimeout);
  const Future to_client = server.submit("client", "hold", {}, kLongTimeout);
  const auto at_server = server.inbox->take();
  const auto at_client = client.inbox->take();
  server.stop();
  server.stop();
  EXPECT_EQ(failure_of(to_client).kind(), ErrorKind::kCancelled);
  EXPECT_EQ(failure_of(to_server).kind(), ErrorKind::kPeerLost);
  EXPECT_TRUE(failure_of(to_server).may_have_run());
  EXPECT_FALSE(at_server->wanted(Clock::now()));
  EXPECT_FALSE(at_client->wanted(Clock::now()));
  EXPECT_EQ(thrown<Error>([&] { server.ask("client", ""); }), "the test closed it");
  EXPECT_EQ(thrown<Error>([&] { server.listen(any_address()); }), "the test closed it");
}

TEST_P(Calls, EndWhenTheirNodeClosesUnderThem) {
  std::atomic<int> answered{0};
  const auto ask = [&] {
    const std::string bytes = noise(20'000);
    const std::array<std::string_view, 1> blocks{bytes};
    const auto forever = [&] {
      for (;; ++answered) client.call("server", "echo", {{}, {}, blocks}, kLongTimeout);
    };
    EXPECT_CONTAINS(thrown<Error>(forever), "the test closed it");
  };
  const std::array threads{std::jthread(ask), std::jthread(ask), std::jthread(ask)};
  EXPECT_TRUE(eventually([&] { return answered.load() > 20; }));
  client.stop();
}

TEST_P(Calls, FinishDuringADrainWhichRefusesNewOnes) {
  const Future accepted = client.submit("server", "hold", {}, kLongTimeout);
  const auto request = server.inbox->take();
  server.drain(Clock::now());
  const std::jthread closer([&] {
    server.drain(Clock::now() + kLongTimeout);
    server.stop();
  });
  const Error refused = failure_of(client.submit("server", "echo", {}, kLongTimeout));
  EXPECT_EQ(refused.kind(), ErrorKind::kPeerLost);
  EXPECT_FALSE(refused.may_have_run());
  const std::string bytes = noise(6 << 20);
  request->reply(text(bytes));
  EXPECT_TRUE(reply_to(accepted).body == bytes);
}

TEST_P(Calls, MayOutliveTheirNodes) {
  auto caller = std::make_unique<TestNode>(options("caller"));
  auto callee = std::make_unique<TestNode>(options("callee"));
  link(*caller, *callee);
  const Future future = caller->submit("callee", "hold", {}, kLongTimeout);
  const auto request = callee->inbox->take();
  caller.reset();
  callee.reset();
  request->reply(text("to nobody"));
  EXPECT_EQ(request->caller(), "caller");
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kCancelled);
}

TEST_P(Calls, MayGoToTheNodeItself) {
  const std::string bytes = noise(1 << 20);
  const std::array<std::string_view, 1> blocks{bytes};
  const Message reply = client.call("client", "echo", {"s", bytes, blocks}, kLongTimeout);
  EXPECT_TRUE(reply.body == bytes && view(reply.blocks.at(0)) == bytes);
  const Future held = client.submit("client", "hold", {}, kLongTimeout);
  EXPECT_EQ(client.inbox->take()->caller(), "client");
  EXPECT_CONTAINS(failure_of(held).what(), "dropped");
}

}  // namespace
}  // namespace oxcart::rpc
