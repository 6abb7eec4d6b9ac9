// What a token keeps out, between real nodes.

#include "relay.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

constexpr std::string_view kOtherToken = "another token, just as long";

class Tokens : public OverEachTransport {
 protected:
  NodeOptions with(std::string name, std::string_view token) {
    NodeOptions result = options(std::move(name), {}, log.sink());
    result.token = token;
    return result;
  }

  /// What a call fails with when the two ends have these tokens.
  std::string refusal(std::string_view at_server, std::string_view at_client) {
    TestNode server(with("server", at_server));
    TestNode client(with("client", at_client));
    client.connect(server.listen(any_address()));
    const Error error = failure_of(client.submit("server", "hold", {}, kLongTimeout));
    EXPECT_EQ(error.kind(), ErrorKind::kAuth);
    EXPECT_FALSE(error.may_have_run());
    EXPECT_TRUE(log.comes_to_say("error: client: cannot link to "));
    EXPECT_EQ(server.inbox->try_take(), nullptr);
    EXPECT_TRUE(server.stats().links.empty());
    EXPECT_EQ(server.stats().traffic.bytes_received, 0);
    for (const std::string_view token : {kToken, kOtherToken}) {
      EXPECT_EQ((log.text() + error.what()).find(token), std::string::npos);
    }
    return error.what();
  }

  Log log;
};
INSTANTIATE_FOR_EACH_TRANSPORT(Tokens);

TEST_P(Tokens, MustBeTheSame) {
  EXPECT_CONTAINS(refusal(kToken, kOtherToken), "do not have the same token");
  EXPECT_TRUE(log.comes_to_say("warning: server: turned away a connection from "));
}

TEST_P(Tokens, AreNeededByTheDialler) {
  EXPECT_CONTAINS(refusal(kToken, ""), "it needs a token, and this peer has none");
}

TEST_P(Tokens, AreNeededByTheListener) {
  EXPECT_CONTAINS(refusal("", kToken), "it has no token, and this peer needs one");
}

TEST_P(Tokens, CannotBeSkippedByGreetingInTheClear) {
  TestNode server(with("server", kToken));
  const Fd stranger = dial(endpoint_of(server.listen(any_address())));
  send_record(stranger, Handshake(Handshake::Role::kDialler, {"stranger"}, false).greet());
  ASSERT_TRUE(is_ready(stranger.get(), POLLRDHUP, kLongTimeout));
  std::string heard(1000, '\0');
  heard.resize(std::max<ssize_t>(recv(stranger.get(), heard.data(), heard.size(), 0), 0));
  EXPECT_TRUE(heard.starts_with(hex("4f584354 0400 0000")));
  EXPECT_EQ(heard.find("server"), std::string::npos);
  EXPECT_TRUE(server.stats().links.empty());
}

class Eavesdropping : public OverEachTransport {
 protected:
  TestNode server{options("the-server")};
  Relay relay{server.listen(any_address())};
  TestNode client{options("the-client")};
};
INSTANTIATE_FOR(Eavesdropping, "tcp", "tcp_token");

TEST_P(Eavesdropping, FindsNamesAndBodiesOnlyWithoutAToken) {
  client.connect(relay.address());
  ASSERT_EQ(client.ask("the-server", "the-body"), "the-body");
  const std::string wire = relay.transcript();
  for (const std::string_view text : {"the-server", "the-client", "the-body"}) {
    EXPECT_EQ(wire.find(text) == std::string::npos, has_token()) << text;
  }
  EXPECT_EQ(wire.find(kToken), std::string::npos);
}

class Tampering : public Eavesdropping {};
INSTANTIATE_FOR(Tampering, "tcp_token");

TEST_P(Tampering, CostsAConnectionAndNoCall) {
  client.connect(relay.address());
  ASSERT_EQ(client.ask("the-server", "before"), "before");
  relay.flip_a_bit();
  EXPECT_EQ(client.ask("the-server", "after"), "after");
  EXPECT_EQ(client.stats().links.at("the-server").resumes, 1);
}

}  // namespace
}  // namespace oxcart::rpc
