// The limits on connections and handshakes, and what is logged of links.

#include "raw_peer.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

class Admissions : public OverEachTransport {
 protected:
  /// Returns when the listener has spoken, so that it counts as a handshake.
  static Fd stranger(const std::string& address) {
    Fd socket = dial(endpoint_of(address));
    EXPECT_TRUE(is_ready(socket.get(), POLLIN, kLongTimeout));
    return socket;
  }

  static bool is_hung_up(const Fd& socket, Duration within = {}) {
    return is_ready(socket.get(), POLLRDHUP, within);
  }

  Log log;
};
INSTANTIATE_FOR(Admissions, "tcp", "unix", "shm", "shm_token");

TEST_P(Admissions, StopAtMaxConnectionsUntilAPeerLeaves) {
  TestNode server(options("server", {.max_connections = 2}, log.sink()));
  EXPECT_EQ(server.ask("server", "x"), "x");  // Its own link does not count.
  TestNode first(options("first"));
  TestNode second(options("second"));
  TestNode third(options("third"));
  const std::string address = link(first, server);
  second.connect(address);
  ASSERT_EQ(second.ask("server", "x"), "x");
  third.connect(address);
  const std::string reason = "'server' has as many links as max_connections allows, which is 2";
  EXPECT_TRUE(times_out_saying(third, reason, "server"));
  EXPECT_TRUE(log.comes_to_say(reason));
  EXPECT_EQ(second.ask("server", "still"), "still");
  first.stop();
  EXPECT_EQ(third.ask("server", "now"), "now");
}

TEST_P(Admissions, PastMaxHandshakesDisplaceTheOldest) {
  TestNode server(options("server", {.max_handshakes = 2}, log.sink()));
  const std::string address = server.listen(any_address());
  const Fd oldest = stranger(address);
  const Fd middle = stranger(address);
  EXPECT_FALSE(is_hung_up(oldest));
  const Fd newest = stranger(address);
  EXPECT_TRUE(is_hung_up(oldest, kLongTimeout));
  EXPECT_FALSE(is_hung_up(middle) || is_hung_up(newest));
  EXPECT_TRUE(log.comes_to_say("no room for another connection: max_handshakes is 2"));
  TestNode client(options("client"));
  client.connect(address);
  EXPECT_EQ(client.ask("server", "x"), "x");
}

TEST_P(Admissions, EndAtTheHandshakeTimeout) {
  TestNode server(options("server", {.handshake_timeout = 20ms}, log.sink()));
  EXPECT_TRUE(is_hung_up(stranger(server.listen(any_address())), kLongTimeout));
  EXPECT_TRUE(log.comes_to_say("no handshake within handshake_timeout, which is 0.02 s"));
}

TEST_P(Admissions, AndPartingsAreLoggedAtBothEnds) {
  TestNode server(options("server", {}, log.sink()));
  TestNode client(options("client", {}, log.sink()));
  link(client, server);
  const std::string over(transport());
  EXPECT_TRUE(log.comes_to_say("info: client: linked to 'server' over " + over));
  EXPECT_TRUE(log.comes_to_say("info: server: linked to 'client' over " + over));
  client.stop();
  EXPECT_TRUE(log.comes_to_say("info: client: the link to 'server' ended: "));
  EXPECT_TRUE(log.comes_to_say("info: server: the link to 'client' ended: the peer was closed"));
  EXPECT_EQ(std::min(log.text().find("warning: "), log.text().find("error: ")), std::string::npos)
      << log.text();
}

class TlsAdmissions : public Admissions {};
INSTANTIATE_FOR(TlsAdmissions, "tcp_token");

TEST_P(TlsAdmissions, EndAtMaxHandshakeBytes) {
  TestNode server(options("server", {.max_handshake_bytes = 4096}, log.sink()));
  const std::string address = server.listen(any_address());
  const Fd wordy = stranger(address);
  send_record(wordy, hex("16 0301 1000"));  // A TLS record of 4,096 bytes is to follow.
  EXPECT_TRUE(is_hung_up(wordy, kLongTimeout));
  EXPECT_TRUE(log.comes_to_say("past max_handshake_bytes, which is 4096"));
  TestNode client(options("client", {.max_handshake_bytes = 4096}));
  client.connect(address);
  EXPECT_EQ(client.ask("server", "x"), "x");
}

}  // namespace
}  // namespace oxcart::rpc
