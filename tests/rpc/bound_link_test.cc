// The calls of sessions, which are bound to one life of a link.

#include <optional>

#include "relay.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

class BoundLinks : public OverEachTransport {
 protected:
  BoundLink open(TestNode& match, std::string_view to = "server") {
    const Future opening = client.open(to, "f", {}, kLongTimeout);
    const auto request = match.inbox->take();
    EXPECT_EQ(request->mode(), CallMode::kOpen);
    life = request->caller_life();
    request->reply({});
    reply_to(opening);
    return BoundLink(opening);
  }

  Future submit(const BoundLink& bound, std::string_view function = "f",
                const Payload& payload = {}) const {
    ++calls->in_flight;
    return bound.submit(function, payload, kLongTimeout, nullptr, 0, calls);
  }

  std::optional<TestNode> server{options("server", {.max_queued_bytes = 4000})};
  TestNode client{options("client")};
  CallerLife life;
  std::shared_ptr<SessionCalls> calls = std::make_shared<SessionCalls>();
};
INSTANTIATE_FOR_EACH_TRANSPORT(BoundLinks);

TEST_P(BoundLinks, StayWithTheMatchThatTheirOpeningWentTo) {
  const std::jthread linker([&] { link(client, *server); });
  const BoundLink bound = open(*server, "serv*");
  EXPECT_EQ(bound.peer(), "server");
  const Future call = submit(bound);
  const auto request = server->inbox->take();
  EXPECT_EQ(request->mode(), CallMode::kInSession);
  EXPECT_EQ(request->caller_life(), life);
  request->reply(text("result"));
  EXPECT_EQ(reply_to(call).body, "result");
}

TEST_P(BoundLinks, NeverReachARestartedServer) {
  link(client, *server);
  const BoundLink bound = open(*server);
  const Future in_flight = submit(bound);
  auto request = server->inbox->take();
  server->stop();
  const Error error = failure_of(in_flight);
  EXPECT_EQ(error.kind(), ErrorKind::kSessionLost);
  EXPECT_TRUE(error.may_have_run());
  request.reset();

  server.emplace(options("server"));
  link(client, *server);
  EXPECT_CONTAINS(thrown<Error>([&] { submit(bound); }), "the link to 'server' has ended");
  bound.close("f", {}, 0);
  EXPECT_EQ(client.ask("server", "after"), "after");
  EXPECT_EQ(server->inbox->try_take(), nullptr);
}

TEST_P(BoundLinks, StopWaitingForCreditWhenTheirLifeEnds) {
  link(client, *server);
  const BoundLink bound = open(*server);
  submit(bound, "f", text(noise(4000)));
  const auto request = server->inbox->take();
  // The interrupt runs within the wait.
  static TestNode* to_stop = nullptr;
  to_stop = &*server;
  EXPECT_CONTAINS(thrown<Error>([&] {
                    bound.submit("f", {}, kLongTimeout, [] { to_stop->stop(); }, 0, calls);
                  }),
                  "the link to 'server' has ended");
}

TEST_P(BoundLinks, CloseWithoutWaitingForCreditAndBehindEarlierCalls) {
  link(client, *server);
  const BoundLink bound = open(*server);
  submit(bound, "f", text(noise(4000)));
  bound.close("f", text("last"), 0);
  EXPECT_EQ(client.ask("server", "after"), "after");
  const auto first = server->inbox->take();
  EXPECT_EQ(server->inbox->try_take(), nullptr);
  first->reply({});
  const auto second = server->inbox->take();
  EXPECT_EQ(second->message().body, "last");
  EXPECT_EQ(second->mode(), CallMode::kInSession);
}

TEST_P(BoundLinks, SayWhichEndsLeaveTheStateInDoubt) {
  using enum ErrorKind;
  struct Case {
    Error sent;
    ErrorKind seen;
    bool is_in_doubt;
  };
  const std::vector<Case> cases{{Error::remote("T", "m", "tb"), kRemote, false},
                                {{kBatch, "m", true}, kBatch, false},
                                {{kTimeout, "m", false}, kTimeout, false},
                                {{kTimeout, "m", true}, kTimeout, true},
                                {{kCancelled, "m", true}, kCancelled, true},
                                {{kSessionLost, "m", false}, kSessionLost, true},
                                {{kNoSuchFunction, "m", false}, kSessionLost, true},
                                {{kPeerLost, "m", false}, kSessionLost, true}};
  link(client, *server);
  const BoundLink bound = open(*server);
  for (const auto& [sent, seen, is_in_doubt] : cases) {
    calls = std::make_shared<SessionCalls>();
    const Future call = submit(bound);
    server->inbox->take()->fail(sent);
    EXPECT_EQ(failure_of(call).kind(), seen);
    EXPECT_EQ(calls->is_in_doubt, is_in_doubt) << static_cast<int>(sent.kind());
    EXPECT_EQ(calls->in_flight, 0);
  }
}

TEST_P(BoundLinks, EndOnceAtTheServerWhenTheirCallerLeaves) {
  link(client, *server);
  open(*server);
  client.stop();
  ASSERT_TRUE(eventually([&] { return !server->inbox->ended_lives().empty(); }));
  server->stop();
  EXPECT_EQ(server->inbox->ended_lives(), std::vector{life});
}

class CutBoundLinks : public BoundLinks {};
INSTANTIATE_FOR(CutBoundLinks, "tcp");

TEST_P(CutBoundLinks, KeepTheirLife) {
  const Relay relay(server->listen(any_address()), [] { return 5000; });
  client.connect(relay.address());
  const BoundLink bound = open(*server);
  const std::string body = noise(2000);
  for (int i = 0; i < 10; ++i) {
    const Future call = submit(bound, "f", text(body));
    const auto request = server->inbox->take();
    EXPECT_EQ(request->caller_life(), life);
    request->reply({});
    reply_to(call);
  }
  EXPECT_TRUE(eventually([&] { return client.link("server").value_or(LinkStats{}).resumes >= 3; }));
  EXPECT_TRUE(server->inbox->ended_lives().empty());
}

}  // namespace
}  // namespace oxcart::rpc
