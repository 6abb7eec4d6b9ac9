// A peer that misbehaves loses its own link, with a logged reason, and harms no other.

#include "raw_peer.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

class BadPeers : public OverEachTransport {
 protected:
  // The smaller value holds on a link, so only the raw peer's is held to this one.
  RawPeer raw_peer(Duration dead_after = kLongTimeout) {
    return {address, transport() == "shm", {.dead_after = dead_after}};
  }

  void expect_only_raw_is_lost(const Future& doomed, const std::string& reason) {
    const Error error = failure_of(doomed);
    EXPECT_EQ(error.kind(), ErrorKind::kPeerLost);
    EXPECT_CONTAINS(error.what(), reason);
    EXPECT_TRUE(log.comes_to_say("warning: server: the link to 'raw' ended: " + reason));
    EXPECT_FALSE(server.is_linked_to("raw"));
    echo(*server.inbox->take());
    EXPECT_EQ(reply_to(healthy).body, "fine");
    EXPECT_EQ(client.stats().links.at("server").resumes, 0);
  }

  Log log;
  TestNode server{options("server", {}, log.sink())};
  TestNode client{options("client")};
  const std::string address = link(client, server);
  const Future healthy = client.submit("server", "hold", text("fine"), kLongTimeout);
};
INSTANTIATE_FOR_EACH_TRANSPORT(BadPeers);

TEST_P(BadPeers, ThatAreSilent) {
  const RawPeer raw = raw_peer(400ms);
  expect_only_raw_is_lost(server.submit("raw", "f", {}, kLongTimeout),
                          "nothing was heard for dead_after, which is 0.4 s");
}

TEST_P(BadPeers, ThatSendHeartbeatsButReadNothing) {
  const std::string bytes = noise(16 << 20);
  RawPeer raw = raw_peer(400ms);
  const std::jthread heart([&raw](const std::stop_token& stop) {
    const auto beat = [&] {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) {
        raw.send(bytes_of(FrameHeader{.kind = FrameKind::kAck}));
      }
    };
    thrown<StreamEnded>(beat);
  });
  const Future doomed = server.submit("raw", "f", text(bytes), kLongTimeout);
  EXPECT_EQ(client.ask("server", "meanwhile"), "meanwhile");
  expect_only_raw_is_lost(doomed, "nothing was read for 1.2 s");
  EXPECT_FALSE(failure_of(doomed).may_have_run());
}

TEST_P(BadPeers, ThatAnnounceAMessagePastTheLimit) {
  RawPeer raw = raw_peer();
  const Future doomed = server.submit("raw", "f", {}, kLongTimeout);
  raw.send(
      bytes_of(FrameHeader{.kind = FrameKind::kLongRequest, .slot = 0, .body_bytes = 1ULL << 40}));
  expect_only_raw_is_lost(doomed, "it broke the protocol: a frame announces a part of ");
}

class BadRings : public BadPeers {};
INSTANTIATE_FOR(BadRings, "shm");

TEST_P(BadRings, WithANonsenseWritePosition) {
  RawPeer raw = raw_peer();
  const Future doomed = server.submit("raw", "f", {}, kLongTimeout);
  raw.outbound->control().written = 1ULL << 40;
  raw.wake();
  expect_only_raw_is_lost(doomed, "it broke the protocol: the ring's write position is corrupt");
}

TEST_P(BadRings, WithANonsenseReadPosition) {
  const RawPeer raw = raw_peer();
  raw.inbound->control().read = 1ULL << 40;
  expect_only_raw_is_lost(server.submit("raw", "f", text(noise(1 << 20)), kLongTimeout),
                          "the ring's read position is corrupt");
}

TEST_P(BadRings, WithABlockOutsideTheArena) {
  RawPeer raw = raw_peer();
  const Future doomed = server.submit("raw", "f", {}, kLongTimeout);
  raw.send(std::string(bytes_of(FrameHeader{.kind = FrameKind::kRequest, .block_count = 1}))
               .append(bytes_of(BlockEntry{1, 1 << 30})));
  expect_only_raw_is_lost(doomed, "it broke the protocol: a block lies outside the arena");
}

}  // namespace
}  // namespace oxcart::rpc
