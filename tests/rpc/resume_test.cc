// Calls between real nodes, through a relay that cuts their connections.

#include <array>
#include <deque>

#include "relay.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

constexpr unsigned kThreads = 4;
constexpr unsigned kCallsPerThread = 60;

std::string block_of(unsigned thread, unsigned call) {
  return noise(call % 20 == 7 ? 600'000 : call * 97, thread * 1000 + call + 1);
}

class Resume : public OverEachTransport {
 protected:
  // Even threads lend their blocks, and odd ones keep several calls in flight.
  void make_calls(unsigned thread) {
    std::deque<std::pair<unsigned, Future>> in_flight;
    const auto check = [thread](unsigned call, const Message& reply) {
      EXPECT_EQ(reply.body, std::to_string(call));
      EXPECT_TRUE(view(reply.blocks.at(0)) == block_of(thread, call));
    };
    const auto wait_for = [&](std::size_t most) {
      for (; in_flight.size() > most; in_flight.pop_front()) {
        check(in_flight.front().first, reply_to(in_flight.front().second));
      }
    };
    for (unsigned call = 0; call < kCallsPerThread; ++call) {
      const std::string schema = std::to_string(thread);
      const std::string body = std::to_string(call);
      const std::string block = block_of(thread, call);
      const std::array<std::string_view, 1> blocks{block};
      if (thread % 2 == 0) {
        check(call, client.call("server", "echo", {schema, body, blocks}, kLongTimeout));
      } else {
        in_flight.emplace_back(
            call, client.submit("server", "echo", {schema, body, blocks}, kLongTimeout));
      }
      wait_for(5);
    }
    wait_for(0);
  }

  std::array<std::atomic<unsigned>, kThreads> handled{};
  Log log;
  TestNode server{options("server", {}, log.sink())};
  TestNode client{options("client", {}, log.sink())};
};
INSTANTIATE_FOR(Resume, "tcp", "tcp_token");

TEST_P(Resume, LosesRepeatsAndReordersNothing) {
  server.inbox->on_echo = [this](Request& request) {
    const Message& message = request.message();
    EXPECT_EQ(message.body, std::to_string(handled.at(std::stoul(*message.schema))++));
  };
  // NOLINTNEXTLINE(bugprone-random-generator-seed): failures must repeat.
  const Relay relay(server.listen(any_address()), [random = std::minstd_rand(4)]() mutable {
    // Some connections end within their handshake.
    const std::size_t most = random() % 3 == 0 ? 1500 : 600'000;
    return 1 + random() % most;
  });
  client.connect(relay.address());
  {
    std::array<std::jthread, kThreads> threads;
    for (unsigned thread = 0; thread < kThreads; ++thread) {
      threads.at(thread) = std::jthread([this, thread] { EXPECT_NO_THROW(make_calls(thread)); });
    }
  }
  for (const auto& count : handled) EXPECT_EQ(count, kCallsPerThread);
  EXPECT_TRUE(eventually([&] {
    const NodeStats stats = client.stats();
    return stats.links.contains("server") && stats.links.at("server").resumes >= 20;
  }));
  EXPECT_TRUE(log.comes_to_say("warning: client: the link to 'server' was cut, and may resume: "));
  EXPECT_TRUE(log.comes_to_say("info: server: the link to 'client' has resumed"));
}

}  // namespace
}  // namespace oxcart::rpc
