// The bytes that this release writes, worked out from docs/wire-format.md.

#include "link/call_state.h"
#include "protocol/link_protocol.h"
#include "string_sink.h"
#include "support.h"

namespace oxcart::rpc {
namespace {

using Role = Handshake::Role;

TEST(GoldenRecords, OfEveryKind) {
  Handshake handshake(Role::kListener,
                      {"ab", 0x1122334455667788, kFeatureSharedMemory, {3, 4, 5, 0x1000000ns}},
                      true);
  EXPECT_EQ(handshake.challenge(), hex("4f584354 0400 0000"));
  handshake.on_secured();
  // Versions, features, instance, three limits, dead_after, name.
  EXPECT_EQ(handshake.greet(),
            hex("4f584354 0100 3300  0100 0100 01000000 8877665544332211"
                "0300000000000000 0400000000000000 0500000000000000 0000000100000000 02 6162"));
  EXPECT_EQ(Handshake::refuse("no"), hex("4f584354 0300 0200 6e6f"));

  // Segment, attempt, stream, position.
  Handshake leader(Role::kListener, {"ab", 0}, false);
  leader.offer(7);
  EXPECT_EQ(leader.accept({6, 0x0102}, true),
            hex("4f584354 0200 1900  01 0700000000000000 0600000000000000 0201000000000000"));
}

// A header's first line is its kind, name size, slot, blocks, schema size and body size. Its second
// is the acknowledgement, call, timeout, priority and load.
class GoldenFrames : public testing::Test {
 protected:
  void SetUp() override {
    protocol.accept({2, 1}, now, effects);
    protocol.attach(sink, {2, 1, {}, {}, features}, nullptr, now, effects);
    EXPECT_EQ(sink.take(),
              hex("05 00 ffff 00000000 0000000000000000 0000000000000000"
                  "0000000000000000 0000000000000000 0000000000000000 0000000000000000"));
    Frame request{
        .header = {.kind = FrameKind::kRequest, .call = 9, .priority = 3, .load = served_mode},
        .name = "f",
        .schema = {},
        .message = {},
        .end = 0x39};
    ticket = protocol.receive_request(request, abandoned, now, effects).value().request;
  }

  CallId call(OutgoingMessage message, TimePoint deadline = kNever, std::int32_t priority = 0,
              CallMode mode = CallMode::kCall) {
    OutgoingCalls::WaiterId turn = 0;
    const CallId id = protocol.outgoing()
                          .begin({"fn", message.content_bytes(), deadline, priority, now, mode},
                                 std::make_shared<CallState>(), turn)
                          .value();
    protocol.outgoing().send(id, message, now, effects);
    return id;
  }

  std::uint32_t features = 0;
  std::uint32_t served_mode = 0;
  const TimePoint now{1h};
  const std::string long_body = noise(0x40001);
  StringSink sink;
  std::atomic<bool> abandoned{false};
  Effects effects;
  LinkProtocol protocol{"other", {}};
  LinkProtocol::RequestId ticket;
};

TEST_F(GoldenFrames, RequestAndCancel) {
  const CallId id =
      call({{},
            "hi",
            {{"xyz", nullptr, nullptr}, {"ab", nullptr, std::make_shared<Placement>(0x41040)}}},
           now + 0x0102ns, -2);
  EXPECT_EQ(sink.take(), hex("01 02 ffff 02000000 0000000000000000 0200000000000000"
                             "3900000000000000 0100000000000000 0201000000000000 feffffff 00000000"
                             "666e  0300000000000000 0000000000000000"
                             "0200000000000000 4010040000000000  6869 78797a"));
  protocol.outgoing().cancel(id, now, effects);
  EXPECT_EQ(sink.take(),
            hex("04 00 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0100000000000000 0000000000000000 0000000000000000"));
}

TEST_F(GoldenFrames, ReplyAndARepeatedSchema) {
  OutgoingMessage message{"S", "ok"};
  protocol.reply(ticket, message, 5, now);
  const std::string reply = sink.take();
  const std::string slot = reply.substr(2, 1) + '\0';  // It is the sender's choice, below 256.
  EXPECT_EQ(reply, hex("02 00") + slot +
                       hex("00000000 0100000000000000 0200000000000000"
                           "3900000000000000 0900000000000000 0000000000000000 03000000 05000000"
                           "53 6f6b"));
  call({"S", "!"});
  EXPECT_EQ(sink.take(),
            hex("01 02") + slot +
                hex("00000000 0000000000000000 0100000000000000"
                    "3900000000000000 0100000000000000 ffffffffffffffff 0000000000000000"
                    "666e 21"));
}

TEST_F(GoldenFrames, Error) {
  protocol.fail(ticket, Error(ErrorKind::kOverloaded, "m"), 5, now);
  EXPECT_EQ(sink.take(), hex("03 00 ffff 00000000 0000000000000000 0f00000000000000"
                             "3900000000000000 0900000000000000 0000000000000000 03000000 05000000"
                             "05 00 01000000 6d 00000000 00000000"));
}

TEST_F(GoldenFrames, LongReplyAndPieces) {
  OutgoingMessage message{"S", long_body};
  protocol.reply(ticket, message, 5, now);
  const std::string bytes = sink.take();
  EXPECT_EQ(bytes.substr(0, 113),
            hex("08 00 0000 00000000 0100000000000000 0100040000000000"
                "3900000000000000 0900000000000000 0000000000000000 03000000 05000000"
                "09 00 0000 00000000 0000000000000000 0000040000000000"
                "3900000000000000 0000000000000000 0000000000000000 0000000000000000  53"));
  EXPECT_TRUE(bytes.substr(113, 0x3ffff) == long_body.substr(0, 0x3ffff));
  EXPECT_EQ(bytes.substr(113 + 0x3ffff),
            hex("09 00 0000 00000000 0000000000000000 0200000000000000"
                "3900000000000000 0000000000000000 0000000000000000 0000000000000000") +
                long_body.substr(0x3ffff));
}

TEST_F(GoldenFrames, LongRequestAndAbort) {
  sink.room = 58;
  const CallId id = call({{}, long_body});
  protocol.outgoing().cancel(id, now, effects);
  EXPECT_EQ(sink.take(),
            hex("07 02 0000 00000000 0000000000000000 0100040000000000"
                "3900000000000000 0100000000000000 ffffffffffffffff 0000000000000000  666e"));
  sink.room = std::string::npos;
  protocol.flush(now);
  EXPECT_EQ(sink.take().substr(56 + 0x40000),
            hex("0a 00 0000 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0000000000000000 0000000000000000 0000000000000000"));
}

TEST_F(GoldenFrames, Notice) {
  protocol.send_notice({Notice::Kind::kSeek, "a"});
  EXPECT_EQ(sink.take(), hex("0b 00 ffff 00000000 0000000000000000 0400000000000000"
                             "3900000000000000 0000000000000000 0000000000000000 0000000000000000"
                             "02 01 61 00"));
}

TEST_F(GoldenFrames, GoodbyeOnClosing) {
  protocol.say_goodbye(Error(ErrorKind::kOther, "closed"), now, effects);
  EXPECT_EQ(sink.take(),
            hex("06 00 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0000000000000000 0000000000000000 0000000000000000"));
  // Goodbyes that cross end the stream, so that neither end lingers.
  Frame theirs;
  theirs.header.kind = FrameKind::kGoodbye;
  protocol.receive(theirs, now, effects);
  EXPECT_EQ(protocol.state(), LinkProtocol::State::kDown);
}

TEST_F(GoldenFrames, GoodbyeWithAReason) {
  protocol.end("why", effects);
  EXPECT_EQ(sink.take(), hex("06 00 ffff 00000000 0000000000000000 0300000000000000"
                             "3900000000000000 0000000000000000 0000000000000000 0000000000000000"
                             "776879"));
}

TEST_F(GoldenFrames, CancelForATimeout) {
  call({}, now + 1s);
  sink.take();
  protocol.outgoing().expire(now + 1s, [] { return ""; }, effects);
  EXPECT_EQ(sink.take(),
            hex("04 00 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0100000000000000 0000000000000000 00000000 01000000"));
}

class GoldenStreams : public GoldenFrames {
 protected:
  GoldenStreams() {
    features = 0x4;
    served_mode = 1;
  }
};

TEST_F(GoldenStreams, RequestsOfEachMode) {
  call({}, now + 0x0102ns, 0, CallMode::kStream);
  call({}, now + 0x0102ns, 0, CallMode::kOpen);
  call({}, now + 0x0102ns, 0, CallMode::kInSession);
  EXPECT_EQ(sink.take(),
            hex("01 02 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0100000000000000 ffffffffffffffff 00000000 01000000  666e"
                "01 02 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0200000000000000 0201000000000000 00000000 02000000  666e"
                "01 02 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0300000000000000 0201000000000000 00000000 03000000  666e"));
}

TEST_F(GoldenStreams, ItemAndEnd) {
  OutgoingMessage item{{}, "hi", {{"xyz", nullptr, nullptr}}};
  protocol.send_item(ticket, item, now);
  OutgoingMessage end;
  protocol.reply(ticket, end, 5, now);
  EXPECT_EQ(sink.take(),
            hex("11 00 ffff 01000000 0000000000000000 0200000000000000"
                "3900000000000000 0900000000000000 0000000000000000 03000000 00000000"
                "0300000000000000 0000000000000000  6869 78797a"
                "02 00 ffff 00000000 0000000000000000 0000000000000000"
                "3900000000000000 0900000000000000 0000000000000000 03000000 05000000"));
}

TEST_F(GoldenStreams, LongItem) {
  OutgoingMessage item{"S", long_body};
  protocol.send_item(ticket, item, now);
  EXPECT_EQ(sink.take().substr(0, 113),
            hex("12 00 0000 00000000 0100000000000000 0100040000000000"
                "3900000000000000 0900000000000000 0000000000000000 03000000 00000000"
                "09 00 0000 00000000 0000000000000000 0000040000000000"
                "3900000000000000 0000000000000000 0000000000000000 0000000000000000  53"));
}

TEST_F(GoldenStreams, ItemsRead) {
  const CallId id = call({}, kNever, 0, CallMode::kStream);
  sink.take();
  Frame item{.header = {.kind = FrameKind::kItem, .call = id},
             .name = {},
             .schema = {},
             .message = {},
             .end = 0x73};
  item.message.body = "hi";
  protocol.receive(item, now, effects);
  protocol.outgoing().on_items_read(id, item_cost(2));
  EXPECT_EQ(sink.take(),
            hex("13 00 ffff 00000000 0000000000000000 0000000000000000"
                "7300000000000000 0100000000000000 0000000000000000 00000000 02200000"));
}

TEST(GoldenGrants, OfEveryKind) {
  const TimePoint now{1h};
  StringSink sink;
  Effects effects;
  LinkProtocol protocol{"other", {}};
  FunctionList functions;
  functions.add(std::array{ListedFunction{"a", 7}, ListedFunction{"bc", 7}});
  protocol.accept({2, 1}, now, effects);
  protocol.attach(sink, {2, 1, {}, {}, 0x2}, nullptr, now, effects, functions.all());
  EXPECT_EQ(sink.take(),
            hex("0c 00 ffff 00000000 0000000000000000 0500000000000000"
                "0000000000000000 0100000000000000 0000000000000000 00000000 07000000"
                "01 61 02 6263"
                "05 00 ffff 00000000 0000000000000000 0000000000000000"
                "0000000000000000 0000000000000000 0000000000000000 0000000000000000"));
  const auto hear = [&](FrameKind kind, std::uint64_t bytes) {
    Frame frame{.header = {.kind = kind, .call = bytes}, .name = "f", .schema = {}, .message = {}};
    protocol.receive(frame, now, effects);
  };
  const auto about_f = [](const std::string& kind, const std::string& bytes,
                          const std::string& priority = "00000000") {
    return hex(kind + "01 ffff 00000000 0000000000000000 0000000000000000 0000000000000000" +
               bytes + "0000000000000000" + priority + "00000000 66");
  };
  hear(FrameKind::kAck, 0);
  const CallTerms terms{"f", 0x10000, kNever, -2};
  OutgoingCalls::WaiterId turn = 0;
  EXPECT_FALSE(protocol.outgoing().begin(terms, std::make_shared<CallState>(), turn));
  EXPECT_EQ(sink.take(), about_f("0d", "0004010000000000", "feffffff"));
  protocol.outgoing().leave(terms, turn);
  protocol.carry_out({{nullptr, 1}, "f", 0x0102});
  EXPECT_EQ(sink.take(), about_f("0e", "0201000000000000"));
  protocol.carry_out({{nullptr, 1}, "f"});
  EXPECT_EQ(sink.take(), about_f("0f", "0000000000000000"));
  hear(FrameKind::kGrant, 0x0304);
  hear(FrameKind::kRecall, 0);
  EXPECT_EQ(sink.take(), about_f("10", "0403000000000000"));
}

TEST(GoldenNotices, OfEveryKind) {
  using enum Notice::Kind;
  const Address tcp = Address::parse("h:1");
  const std::vector<std::pair<Notice, std::string_view>> cases{
      {{kListening, {}, {tcp, Address::parse("unix://p")}},
       "01 00 02 0300 683a31 0800 756e69783a2f2f70"},
      {{kSeek, "a*"}, "02 02 612a 00"},
      {{kUnseek, "a*"}, "03 02 612a 00"},
      {{kFound, "ab", {Address::parse("[::]:1")}}, "04 02 6162 01 0600 5b3a3a5d3a31"},
      {{kSought, "ab", {tcp}}, "05 02 6162 01 0300 683a31"},
      {{kGone, "ab"}, "06 02 6162 00"}};
  for (const auto& [notice, digits] : cases) {
    EXPECT_EQ(notice.encode(), hex(digits));
    EXPECT_TRUE(Notice::decode(hex(digits) + "later fields") == notice) << digits;
  }
}

TEST(GoldenErrors, OfEveryKind) {
  const std::string bytes = hex("01 01 01000000 6d 01000000 54 02000000 7462");
  EXPECT_EQ(encode_error(Error::remote("T", "m", "tb")), bytes);
  EXPECT_EQ(decode_error(bytes + "later fields").traceback(), "tb");
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(decode_error(bytes.substr(0, size)), ProtocolError);
  }
  using enum ErrorKind;
  char code = 0;
  for (const ErrorKind kind :
       {kOther, kRemote, kTimeout, kPeerLost, kNoSuchFunction, kOverloaded, kCancelled, kEncode,
        kBatch, kAuth, kGroupChanged, kSessionLost, kMoved, /*unknown*/ kOther}) {
    EXPECT_EQ(decode_error(code++ + bytes.substr(1)).kind(), kind);
  }
}

}  // namespace
}  // namespace oxcart::rpc
