// How nodes find, keep and lose each other.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <optional>
#include <system_error>

#include "net/socket.h"
#include "raw_peer.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

class Links : public OverEachTransport {
 protected:
  RawPeer raw_peer() { return {address, GetParam() == "shm"}; }

  std::optional<TestNode> server{std::in_place, options("server")};
  const std::string address = server->listen(any_address());
  TestNode client{options("client")};
};
INSTANTIATE_FOR_EACH_TRANSPORT(Links);

TEST_P(Links, CallAndConnectMayPrecedeListen) {
  server.reset();
  const std::array<std::string_view, 1> blocks{"block"};
  const Future early = client.submit("server", "echo", {"s", "early", blocks}, kLongTimeout);
  client.connect(address);
  EXPECT_TRUE(times_out_saying(client, "dialled " + address + ": connect: "));
  server.emplace(options("server")).listen(address);
  EXPECT_EQ(reply_to(early).body, "early");
  EXPECT_EQ(view(reply_to(early).blocks.at(0)), "block");
}

TEST_P(Links, ARestartedServerGetsNewCallsOnly) {
  client.connect(address);
  const Future old = client.submit("server", "hold", {}, kLongTimeout);
  const auto request = server->inbox->take();
  server.reset();
  EXPECT_EQ(failure_of(old).kind(), ErrorKind::kPeerLost);
  server.emplace(options("server")).listen(address);
  EXPECT_EQ(client.ask("server", "again"), "again");
  EXPECT_EQ(server->inbox->try_take(), nullptr);
}

TEST_P(Links, ASecondPeerOfOneNameWaitsUntilItIsFree) {
  client.connect(address);
  ASSERT_EQ(client.ask("server", "first"), "first");
  TestNode twin(options("client"));
  twin.connect(address);
  EXPECT_TRUE(times_out_saying(twin, "the name 'client' is taken by another live peer"));
  EXPECT_EQ(client.ask("server", "still"), "still");
  client.stop();
  EXPECT_EQ(twin.ask("server", "second"), "second");
}

TEST_P(Links, APeerWithTheListenersNameIsRefused) {
  TestNode twin(options("server"));
  twin.connect(address);
  EXPECT_TRUE(times_out_saying(twin, "the name 'server' is taken"));
}

TEST_P(Links, PeersThatDialEachOtherAndThemselvesKeepOneLink) {
  for (int round = 0; round < 10; ++round) {
    TestNode a(options("a"));
    TestNode b(options("b"));
    for (const std::string& target : {a.listen(any_address()), b.listen(any_address())}) {
      a.connect(target);
      b.connect(target);
    }
    for (int i = 0; i < 20; ++i) ASSERT_EQ(a.ask("b", "x") + b.ask("a", "y"), "xy");
    EXPECT_EQ(a.stats().links.size(), 1);
  }
}

TEST_P(Links, SharedMemoryNeedsBothEnds) {
  TestNode plain({.name = "plain", .shared_memory = false, .limits = {}});
  plain.connect(address);
  ASSERT_EQ(plain.ask("server", "x"), "x");
  EXPECT_EQ(plain.stats().links.at("server").transport, GetParam() == "unix" ? "unix" : "tcp");
}

TEST_P(Links, DeathFailsCallsButKeepsEarlierReplies) {
  RawPeer raw = raw_peer();
  const Future answered = server->submit("raw", "f", {}, Duration::max());
  const Future unanswered = server->submit("raw", "f", {}, Duration::max());
  const std::uint64_t call = raw.receive().value().header.call;
  ASSERT_TRUE(raw.receive());
  const Future unread = server->submit("raw", "f", {}, Duration::max());
  raw.send(bytes_of(FrameHeader{.kind = FrameKind::kReply, .call = call}));
  raw.send("half a head");
  raw.vanish();
  server->submit("raw", "f", {}, kLongTimeout);  // A write may be the first to notice.
  EXPECT_EQ(reply_to(answered).body, "");
  EXPECT_EQ(failure_of(unanswered).kind(), ErrorKind::kPeerLost);
  EXPECT_TRUE(failure_of(unanswered).may_have_run());
  EXPECT_EQ(failure_of(unread).may_have_run(), GetParam() != "shm");  // Only a ring can tell.
  // A socket gets a moment to resume. Neither waits for dead_after.
  EXPECT_TRUE(std::string_view(failure_of(unanswered).what())
                  .ends_with(GetParam() == "shm" ? "the connection was closed"
                                                 : "the peer has not come back"))
      << failure_of(unanswered).what();
}

TEST_P(Links, ALentBlockIsCopiedWhenItsCallEndsUnsent) {
  TestNode sender(options("sender", {.max_shared_bytes = 0}));
  const std::string bytes = noise(kMaxContentBytes - sizeof(BlockEntry));  // One frame.
  RawPeer raw(sender.listen(any_address()), GetParam() == "shm");
  {
    std::string lent = bytes;
    const std::array<std::string_view, 1> blocks{lent};
    EXPECT_CONTAINS(thrown<Error>([&] { sender.call("raw", "f", {{}, {}, blocks}, 1ms); }),
                    "timed out");
    lent.assign(lent.size(), '\0');
  }
  EXPECT_TRUE(view(raw.receive().value().message.blocks.at(0)) == bytes);
  EXPECT_EQ(raw.receive().value().header.kind, FrameKind::kCancel);
  raw.vanish();
}

TEST_P(Links, ALongCallThatEndsHalfSentIsAbortedAndItsLoanEnds) {
  TestNode sender(options("sender", {.max_shared_bytes = 0}));
  RawPeer raw(sender.listen(any_address()), GetParam() == "shm");
  std::string lent(16 << 20, 'a');
  const std::array<std::string_view, 1> blocks{lent};
  EXPECT_CONTAINS(thrown<Error>([&] { sender.call("raw", "f", {{}, {}, blocks}, 1ms); }),
                  "timed out waiting for its turn to be sent");
  lent.assign(lent.size(), 'z');
  EXPECT_EQ(raw.receive().value().header.kind, FrameKind::kAbort);
  EXPECT_NE(raw.transcript.find("aaaaaaaaaaaaaaaa"), std::string::npos);
  EXPECT_EQ(raw.transcript.find("zzzzzzzzzzzzzzzz"), std::string::npos);
  raw.vanish();
}

TEST_P(Links, AMalformedFrameCostsOnlyItsLink) {
  client.connect(address);
  const Future healthy = client.submit("server", "hold", text("fine"), kLongTimeout);
  const auto request = server->inbox->take();
  RawPeer raw = raw_peer();
  const Future doomed = server->submit("raw", "f", {}, kLongTimeout);
  ASSERT_TRUE(raw.receive());
  raw.send(std::string(sizeof(FrameHeader), 'c'));
  EXPECT_CONTAINS(failure_of(doomed).what(), "it broke the protocol: unknown frame kind 99");
  const Frame goodbye = raw.receive().value();
  EXPECT_EQ(goodbye.header.kind, FrameKind::kGoodbye);
  EXPECT_EQ(goodbye.message.body, "it broke the protocol: unknown frame kind 99");
  EXPECT_FALSE(raw.receive());
  echo(*request);
  EXPECT_EQ(reply_to(healthy).body, "fine");
}

TEST_P(Links, StrangersDoNotHoldUpTheListener) {
  const Fd silent = dial(endpoint_of(address));
  const Fd browser = dial(endpoint_of(address));
  send_record(browser, "GET / HTTP/1.1\r\n\r\n");
  EXPECT_TRUE(is_ready(browser.get(), POLLRDHUP, kLongTimeout));
  client.connect(address);
  EXPECT_EQ(client.ask("server", "x"), "x");
}

TEST_P(Links, LeaveNoDescriptorsBehind) {
  const std::ptrdiff_t before = open_descriptors();
  for (int round = 0; round < 5; ++round) {
    TestNode visitor(options(""));
    visitor.connect(address);
    ASSERT_EQ(visitor.ask("server", "x") + visitor.ask(visitor.name(), "y"), "xy");
  }
  EXPECT_TRUE(eventually([&] { return open_descriptors() == before; }));
}

TEST_P(Links, AForkedChildIsRefusedAndDisturbsNothing) {
  client.connect(address);
  const Future future = client.submit("server", "hold", text("x"), kLongTimeout);
  const auto request = server->inbox->take();
  const pid_t child = fork();
  if (child == 0) {
    Signal signal;
    request->reply(text("from the child"));
    client.poll();
    client.notify_all(signal);
    client.stop();
    _exit(client.inherited() && signal.epoch() == 0 ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  echo(*request);
  EXPECT_EQ(reply_to(future).body, "x");
}

NodeOptions named(std::string name) { return {.name = std::move(name), .limits = {}}; }

TEST(Node, RejectsBadOptions) {
  const auto make = [](const NodeOptions& options) {
    return thrown<std::invalid_argument>([&] { const TestNode node(options); });
  };
  EXPECT_CONTAINS(make(named("model-*")), "reserved for globs");
  EXPECT_CONTAINS(make({.name = "a", .limits = {.max_queued_bytes = 0}}), "must be positive");
  EXPECT_CONTAINS(make({.name = "a", .limits = {.max_shared_bytes = ~0ULL}}), "at most 2**44");
  EXPECT_CONTAINS(make({.name = "a", .token = "short"}), "16 characters or more");
  EXPECT_CONTAINS(make({.name = "a", .limits = {.dead_after = 9ms}}), "at least 0.01 s");
  EXPECT_CONTAINS(make({.name = "a", .limits = {.max_connections = 0}}), "must be positive");
  EXPECT_CONTAINS(make({.name = "a", .limits = {.max_handshake_bytes = 4095}}), "at least 4096");
  EXPECT_THROW(Node(named("a"), nullptr), std::invalid_argument);
  EXPECT_NE(TestNode(named("")).name(), TestNode(named("")).name());
}

TEST(Node, RejectsBadAddressesAndNames) {
  TestNode node(named("a"));
  EXPECT_CONTAINS(thrown<std::invalid_argument>([&] { node.listen("0.0.0.0:0"); }), "insecure");
  EXPECT_CONTAINS(thrown<std::invalid_argument>([&] { node.connect("127.0.0.1:0"); }), "port 0");
  const std::string taken = node.listen("127.0.0.1:0");
  EXPECT_CONTAINS(thrown<std::system_error>([&] { node.listen(taken); }), "listen on " + taken);
  EXPECT_THROW(node.submit("", "f", {}, 1s), std::invalid_argument);
  EXPECT_THROW(node.submit("b", "", {}, 1s), std::invalid_argument);
  EXPECT_TRUE(times_out_saying(node, "no address was dialled"));
}

TEST(Node, DialsAHostByName) {
  TestNode server(named("server"));
  TestNode client(named("client"));
  client.connect("localhost:" + std::to_string(Address::parse(server.listen("localhost:0")).port));
  EXPECT_EQ(client.ask("server", "x"), "x");
}

TEST(Node, ReplacesOnlyAStaleSocketFileAndRemovesItsOwn) {
  const TemporaryFolder folder;
  const std::string path = folder.file("socket");
  listen_on(Endpoint::of_path(path), path);
  std::ofstream(folder.file("data")) << "precious";
  TestNode server(named("server"));
  TestNode client(named("client"));
  client.connect(server.listen("unix://" + path));
  EXPECT_THROW(client.listen("unix://" + path), std::system_error);
  EXPECT_THROW(client.listen("unix://" + folder.file("data")), std::system_error);
  EXPECT_EQ(client.ask("server", "x"), "x");
  EXPECT_EQ(client.stats().links.at("server").transport, "shm");
  server.stop();
  EXPECT_FALSE(std::filesystem::exists(path));
  EXPECT_EQ(std::filesystem::file_size(folder.file("data")), 8);
}

TEST(Node, CallsItselfAgainAfterLosingItsOwnLink) {
  TestNode node(named("a"));
  const Future future = node.submit("a", "throw", {}, kLongTimeout);
  EXPECT_CONTAINS(failure_of(future).what(), "the service broke");
  EXPECT_EQ(node.ask("a", "x"), "x");
}

TEST(Socket, ThatMeetsItselfCountsAsRefused) {
  const Fd fd(socket(AF_INET, SOCK_STREAM, 0), "socket");
  const Endpoint any = endpoint_of("127.0.0.1:0");
  ASSERT_EQ(bind(fd.get(), any.get(), any.size), 0);
  const Endpoint own = Endpoint::of_socket(fd.get());
  ASSERT_EQ(connect(fd.get(), own.get(), own.size), 0);
  EXPECT_CONTAINS(thrown<std::system_error>([&] { finish_connect(fd); }), "refused");
}

}  // namespace
}  // namespace oxcart::rpc
