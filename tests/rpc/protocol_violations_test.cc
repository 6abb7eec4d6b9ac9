// Each way in which the other end can break the protocol.

#include "protocol_pair.h"

namespace oxcart::rpc {
namespace {

using enum FrameKind;

constexpr std::uint64_t kLong = kMaxContentBytes + 1;

std::string frame(const FrameHeader& header, std::string_view rest = {}) {
  return std::string(bytes_of(header)).append(rest);
}

std::string request(CallId call, std::size_t size, std::uint64_t ack = 0) {
  return frame({.kind = kRequest, .name_bytes = 1, .body_bytes = size, .ack = ack, .call = call},
               "f" + noise(size));
}

std::string long_request(std::uint16_t slot, std::uint64_t size, std::string_view name = "g") {
  return frame({.kind = kLongRequest, .name_bytes = 1, .slot = slot, .body_bytes = size}, name);
}

std::string objection(ProtocolPair& pair, ProtocolEnd& end, const std::string& bytes) {
  return thrown<ProtocolError>([&] { end.read(bytes, pair.now); });
}

TEST(ProtocolViolations, AreNamed) {
  const BlockEntry in_arena{1, 64};
  const BlockEntry huge{10'001};
  const std::vector<std::pair<std::string, std::string>> cases{
      {std::string(sizeof(FrameHeader), 'c'), "unknown frame kind 99"},
      {frame({.kind = kItem, .call = 1}), "frame kind 17 was not agreed on"},
      {frame({.kind = kLongItem, .slot = 0, .body_bytes = 9}), "frame kind 18 was not agreed on"},
      {frame({.kind = kItemsRead, .call = 1}), "frame kind 19 was not agreed on"},
      {frame({.kind = kAck, .ack = 57}), "acknowledges 57 bytes, of the 56"},
      {frame({.kind = kAck, .block_count = 1}), "blocks came with a frame that has none"},
      {request(1, 0), "call 1 came twice"},
      {request(2, 3000), "a call to 'f' came without credit"},
      {request(2, 1000) + long_request(0, 10, "f"), "a call to 'f' came without credit"},
      {long_request(0, 3000, "f"), "a part of 3000 bytes"},
      {request(2, 10'001), "a part of 10001 bytes"},
      {long_request(0, 10'001), "a part of 10001 bytes"},
      {frame({.kind = kRequest, .block_count = 1}, bytes_of(huge)), "a part of 10001 bytes"},
      {frame({.kind = kRequest, .block_count = kMaxBlocks + 1}), "announces 16777217 blocks"},
      {frame({.kind = kRequest, .block_count = 1}, bytes_of(in_arena)), "the link has none"},
      {frame({.kind = kRequest, .slot = 3, .call = 2}), "slot 3 is empty"},
      {frame({.kind = kRequest, .slot = 256, .call = 2}), "into slot 256"},
      {frame({.kind = kReply, .call = 1}), "call 1, which is not in flight"},
      {frame({.kind = kLongReply, .slot = 0, .body_bytes = 9}), "not in flight"},
      {frame({.kind = kError, .body_bytes = 1}, "x"), "record: it is cut short"},
      {frame({.kind = kNotice, .body_bytes = 2}, "\2\7"), "record: it is cut short"},
      {frame({.kind = kPiece, .slot = 5}), "no transfer is under way in slot 5"},
      {frame({.kind = kAbort, .slot = 5}), "no transfer is under way in slot 5"},
      {frame({.kind = kPiece, .body_bytes = kLong}), "a piece has 262145 bytes"},
      {long_request(kTransferSlots, 10), "slot 64 is not free"},
      {long_request(0, 10) + long_request(0, 10), "slot 0 is not free"},
      {long_request(0, 0), "a long message is empty"},
      {long_request(0, 2) + frame({.kind = kPiece, .slot = 0, .body_bytes = 3}, "abc"),
       "a piece runs past the end"}};
  for (const auto& [bytes, complaint] : cases) {
    ProtocolPair pair;
    pair.open();
    pair.server.read(request(1, 0), pair.now);
    EXPECT_CONTAINS(objection(pair, pair.server, bytes), complaint);
  }
}

// Call 1 is a plain one, and call 2 a stream whose one item has arrived, at a cost of 8,192.
TEST(ProtocolViolations, OfStreamsAreNamed) {
  struct Case {
    bool is_for_server;
    std::string bytes;
    std::string complaint;
  };
  std::string rest_of_window;
  for (int i = 1; i < 128; ++i) rest_of_window += frame({.kind = kItem, .call = 2});
  const auto read = [](CallId call, std::uint32_t cost) {
    return frame({.kind = kItemsRead, .call = call, .load = cost});
  };
  const std::vector<Case> cases{
      {false, rest_of_window, "nothing was thrown"},
      {false, rest_of_window + frame({.kind = kItem, .call = 2}), "call 2, which has no room"},
      {false, frame({.kind = kItem, .call = 1}), "call 1, which has no room"},
      {false, frame({.kind = kItem, .call = 3}), "call 3, which is not in flight"},
      {false, frame({.kind = kLongItem, .slot = 0, .body_bytes = 9, .call = 3}), "not in flight"},
      {false, frame({.kind = kReply, .call = 2}) + frame({.kind = kItem, .call = 2}),
       "not in flight"},
      {false, frame({.kind = kItem, .body_bytes = 10'001, .call = 2}), "a part of 10001 bytes"},
      {false, frame({.kind = kItem, .slot = 3, .call = 2}), "slot 3 is empty"},
      {true, read(2, 8192) + read(3, 8192), "nothing was thrown"},
      {true, read(2, 8193), "more items of call 2 than it was sent"},
      {true, read(2, 8192) + read(2, 1), "more items of call 2 than it was sent"},
      {true, read(1, 0), "more items of call 1 than it was sent"},
      {true, frame({.kind = kItemsRead, .block_count = 1}),
       "blocks came with a frame that has none"},
      {true, frame({.kind = kRequest, .call = 3, .load = 4}), "unknown mode 4"},
      {true, frame({.kind = kRequest, .call = 3, .load = kMayMove | 4}), "unknown mode 260"},
      {true, frame({.kind = kRequest, .call = 3, .load = 512}), "unknown mode 512"}};
  for (const auto& [is_for_server, bytes, complaint] : cases) {
    ProtocolPair pair;
    pair.features = kFeatureStreams;
    pair.open();
    pair.call("f");
    pair.call("f", {}, {.mode = CallMode::kStream});
    pair.deliver();
    pair.send_item(1);
    pair.deliver();
    pair.server.read(frame({.ack = pair.server.protocol.traffic().bytes_sent}), pair.now);
    // Its own `ack` is then behind, which does no harm.
    EXPECT_CONTAINS(objection(pair, is_for_server ? pair.server : pair.client, bytes), complaint);
  }
}

TEST(ProtocolViolations, IncludeReadingAnItemThatIsStillOnItsWay) {
  for (const bool acknowledges_all : {false, true}) {
    ProtocolPair pair;
    pair.features = kFeatureStreams;
    pair.open();
    const CallId id = pair.call("f", {}, {.mode = CallMode::kStream});
    pair.deliver();
    pair.send_item(0);
    const std::uint64_t ack =
        pair.server.protocol.traffic().bytes_sent - (acknowledges_all ? 0 : 1);
    const std::string read = frame({.kind = kItemsRead, .ack = ack, .call = id, .load = 8192});
    EXPECT_CONTAINS(objection(pair, pair.server, read),
                    acknowledges_all ? "nothing was thrown" : "more items");
  }
}

TEST(ProtocolViolations, IncludeReusingCreditBeforeTheAnswerIsAcknowledged) {
  for (const bool acknowledges_all : {false, true}) {
    ProtocolPair pair;
    pair.open();
    pair.server.read(request(1, 3000), pair.now);
    pair.reply(0);
    const std::uint64_t ack =
        pair.server.protocol.traffic().bytes_sent - (acknowledges_all ? 0 : 1);
    EXPECT_CONTAINS(objection(pair, pair.server, request(2, 0, ack)),
                    acknowledges_all ? "nothing was thrown" : "without credit");
  }
}

TEST(ProtocolViolations, IncludeAnsweringACallThatHasNotLeft) {
  ProtocolPair pair(Limits{});
  pair.open();
  pair.client.capacity = 0;
  const CallId id = pair.call("f", noise(4 * kLong));
  EXPECT_CONTAINS(objection(pair, pair.client, frame({.kind = kReply, .call = id})),
                  "not in flight");
  pair.client.protocol.end("it broke the protocol", pair.client.effects);
  EXPECT_EQ(pair.client.error(0).kind(), ErrorKind::kPeerLost);
}

TEST(ProtocolViolations, IncludeResumingFromAByteThatCannotBe) {
  for (const std::uint64_t position : {55, 10'000}) {
    ProtocolPair pair;
    ProtocolEnd& client = pair.client;
    pair.open();
    pair.call("f");
    pair.deliver();
    pair.reply(0);
    pair.deliver();
    const ResumePoint own = client.protocol.accept({2, 9}, pair.now, client.effects);
    const Agreement agreement{2, 9, pair.agreed, ResumePoint{own.stream, position}};
    const auto resume = [&] {
      client.protocol.attach(client, agreement, nullptr, pair.now, client.effects);
    };
    EXPECT_CONTAINS(thrown<ProtocolError>(resume), "it resumes from byte");
    EXPECT_EQ(client.protocol.state(), LinkProtocol::State::kDown);
  }
}

TEST(ProtocolViolations, IncludeSendingOnAndAcknowledgingNothing) {
  ProtocolPair pair({.max_queued_bytes = 1});  // So that each frame is owed an ack.
  pair.open();
  pair.server.capacity = 0;
  LinkProtocol& server = pair.server.protocol;
  Address address;
  address.host = std::string(60'000, 'h');
  const Notice notice{Notice::Kind::kListening, {}, {address}};
  // Notices alone never fill it, since a third peer can cause them.
  for (std::size_t i = 0; i < 3 * SendWindow::kLargest / address.host.size(); ++i) {
    server.send_notice(notice);
  }
  pair.server.read(frame({}), pair.now);

  const std::string cancel = frame({.kind = kCancel});
  const auto flood = [&] {
    for (std::size_t i = 0; i < SendWindow::kLargest / cancel.size(); ++i) {
      pair.server.read(cancel, pair.now);
      pair.server.heard.clear();
    }
  };
  EXPECT_CONTAINS(thrown<ProtocolError>(flood), "acknowledges nothing");
}

TEST(ProtocolViolations, DoNotIncludeALongGoodbyeWhichIsCutShort) {
  ProtocolPair pair;
  pair.open();
  const std::string reason(kMaxReasonBytes + 1, 'x');
  pair.server.read(frame({.kind = kGoodbye, .body_bytes = reason.size()}, reason), pair.now);
  EXPECT_EQ(pair.server.protocol.last_error(), "the peer dropped the link: " + reason.substr(1));
}

}  // namespace
}  // namespace oxcart::rpc
