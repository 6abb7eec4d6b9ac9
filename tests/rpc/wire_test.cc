// What the handshake, the frame decoder and the parsers accept and refuse.

#include <optional>

#include "net/endpoint.h"
#include "oxcart/rpc/node.h"
#include "protocol/frame_decoder.h"
#include "protocol/handshake.h"
#include "protocol/names.h"
#include "protocol/notice.h"
#include "support.h"

namespace oxcart::rpc {
namespace {

using Role = Handshake::Role;
using Step = Handshake::Step;

Hello hello(std::string name, std::uint64_t instance, std::uint32_t features = 0) {
  return {std::move(name), instance, features, {}};
}

std::string greeting(Hello own) {
  return Handshake(Role::kListener, std::move(own), false).greet();
}

/// Returns what the handshake left unread.
std::string_view feed(Handshake& to, std::string_view bytes, std::size_t piece = 1000) {
  while (!bytes.empty() && (to.step() == Step::kRead || to.step() == Step::kGreet)) {
    if (to.step() == Step::kGreet) {
      to.greet();
      continue;
    }
    const std::string_view part = bytes.substr(0, std::min(piece, to.wanted()));
    to.feed(part);
    bytes.remove_prefix(part.size());
  }
  return bytes;
}

std::string complaint_about(std::string_view bytes) {
  Handshake dialler(Role::kDialler, hello("own", 1), false);
  return thrown<ProtocolError>([&] { feed(dialler, bytes); });
}

TEST(Handshake, TheLowerInstanceDecidesFirstWhicheverDials) {
  for (const std::uint64_t instance : {1, 9}) {
    for (const std::size_t piece : {1, 1000}) {
      Handshake listener(Role::kListener, {"l", 5, 0b101, {10, 200, 30, 4s}}, false);
      Handshake dialler(Role::kDialler, {"d", instance, 0b011, {100, 20, 300, 5s}}, false);
      feed(dialler, listener.greet(), piece);
      ASSERT_EQ(dialler.step(), Step::kGreet);
      feed(listener, dialler.greet(), piece);
      Handshake& leader = instance < 5 ? dialler : listener;
      Handshake& follower = instance < 5 ? listener : dialler;
      ASSERT_EQ(leader.step(), Step::kDecide);
      EXPECT_FALSE(leader.offer(7).leaders);
      feed(follower, leader.accept({3, 40}, true), piece);
      ASSERT_EQ(follower.step(), Step::kDecide);
      EXPECT_EQ(follower.offer(99).attempt, 7);
      EXPECT_EQ(feed(leader, follower.accept({3, 50}, false) + "frames", piece).size(), 6);
      EXPECT_TRUE(follower.they_sent_segment());
      EXPECT_FALSE(leader.they_sent_segment());
      for (const Handshake* end : {&leader, &follower}) {
        EXPECT_EQ(end->step(), Step::kDone);
        EXPECT_TRUE(end->both_have(0b001));
        EXPECT_FALSE(end->both_have(0b110));
        const Agreement agreed = end->agreement();
        EXPECT_EQ(bytes_of(agreed.limits), bytes_of(Limits{10, 20, 30, 4s}));
        EXPECT_EQ(agreed.attempt, 7);
        EXPECT_EQ(agreed.resumes.value().position, end == &leader ? 50 : 40);
      }
    }
  }
}

TEST(Handshake, AcceptsALaterReleaseThatStillSpeaksThisVersion) {
  std::string bytes = greeting({"later", 2, ~0U, {}, 1, 7}) + "more";
  bytes[6] += 4;
  Handshake dialler(Role::kDialler, hello("own", 1), false);
  EXPECT_EQ(feed(dialler, bytes), "");
  EXPECT_EQ(dialler.theirs().name, "later");
}

TEST(Handshake, NamesWhatIsWrong) {
  EXPECT_CONTAINS(complaint_about(greeting({"later", 2, 0, {}, 2, 3})),
                  "the other end speaks 2 to 3, and this one 1 to 1");
  EXPECT_CONTAINS(complaint_about("HTTP/1.1 400 Bad Request"), "not an Oxcart peer");
  EXPECT_CONTAINS(complaint_about(hex("4f584354 0100 0104")), "not an Oxcart peer");
  EXPECT_CONTAINS(complaint_about(hex("4f584354 0100 0000")), "cut short");
  EXPECT_CONTAINS(complaint_about(hex("4f584354 0200 0100 00")), "out of place");
  EXPECT_CONTAINS(complaint_about(greeting(hello("", 2))), "1 to 255 bytes");
  EXPECT_CONTAINS(complaint_about(greeting({"hasty", 2, 0, {.dead_after = 9ms}})), "too short");
  EXPECT_CONTAINS(complaint_about(greeting(hello("leader", 0)) + greeting(hello("leader", 0))),
                  "out of place");
  Handshake dialler(Role::kDialler, hello("own", 1), false);
  EXPECT_EQ(thrown<Refused>([&] { feed(dialler, Handshake::refuse("taken\n")); }),
            "refused: taken\\x0a");
}

TEST(Handshake, ReadsNoHelloInTheClearWhenItHasAToken) {
  Handshake dialler(Role::kDialler, hello("own", 1), true);
  EXPECT_THROW(feed(dialler, greeting(hello("other", 2))), AuthFailed);
  EXPECT_EQ(dialler.theirs().name, "");
}

std::string golden_request() {
  return hex(
      "01 04 0700 02000000 0100000000000000 0200000000000000"
      "0000000000000000 0900000000000000 ffffffffffffffff 00000000 00000000"
      "6563686f 53 0300000000000000 0000000000000000 0000000000000000 0000000000000000"
      "6869 78797a");
}

std::vector<Frame> decode(std::string_view bytes, std::size_t piece, std::uint64_t limit = 4096) {
  FrameDecoder decoder(limit, [](const BlockEntry&) -> Block { throw ProtocolError("no arena"); });
  std::vector<Frame> frames;
  while (!bytes.empty()) {
    const std::span<char> room = decoder.room();
    const std::size_t count = bytes.copy(room.data(), std::min(piece, room.size()));
    bytes.remove_prefix(count);
    std::optional<Frame> frame = decoder.advance(count);
    if (!frame) continue;
    if (frame->header.kind == FrameKind::kLongRequest) decoder.open_transfer(*frame, ~0ULL);
    frames.push_back(std::move(*frame));
  }
  return frames;
}

TEST(Frames, DecodeWholeInPiecesAndWithTrailingBytes) {
  const std::string request = golden_request();
  const std::string bytes =
      request + std::string(bytes_of(FrameHeader{.kind = FrameKind::kAck})) + request + "\1\2";
  for (const std::size_t piece : {1, 7, 1000}) {
    const std::vector<Frame> frames = decode(bytes, piece);
    ASSERT_EQ(frames.size(), 3);
    EXPECT_EQ(frames[1].header.kind, FrameKind::kAck);
    for (const Frame* frame : {&frames[0], &frames[2]}) {
      EXPECT_EQ(frame->header.call, 9);
      EXPECT_EQ(frame->header.slot, 7);
      EXPECT_EQ(frame->name, "echo");
      EXPECT_EQ(frame->schema, "S");
      EXPECT_EQ(frame->message.body, "hi");
      EXPECT_EQ(view(frame->message.blocks.at(0)), "xyz");
      EXPECT_EQ(view(frame->message.blocks.at(1)), "");
    }
    EXPECT_EQ(frames[0].end, request.size());
    EXPECT_EQ(frames[2].end, bytes.size() - 2);
  }
  for (std::size_t size = 0; size < request.size(); ++size) {
    EXPECT_TRUE(decode(request.substr(0, size), 1000).empty());
  }
}

TEST(Frames, AreHeldToTheLimitBeforeAnythingIsAllocated) {
  EXPECT_EQ(decode(golden_request(), 1000, 38).size(), 1);
  EXPECT_THROW(decode(golden_request(), 1000, 37), ProtocolError);
  for (const FrameHeader& header :
       {FrameHeader{.kind = FrameKind::kReply, .schema_bytes = 2, .body_bytes = ~0ULL},
        FrameHeader{.kind = FrameKind::kReply, .block_count = kMaxBlocks},
        FrameHeader{.kind = FrameKind::kLongRequest, .slot = 0, .body_bytes = 4097},
        FrameHeader{.kind = FrameKind::kError, .body_bytes = kMaxContentBytes + 1}}) {
    EXPECT_CONTAINS(thrown<ProtocolError>([&] { decode(bytes_of(header), 1000); }), "its limit");
  }
  const FrameHeader many{.kind = FrameKind::kReply, .block_count = ~0U};
  EXPECT_CONTAINS(thrown<ProtocolError>([&] { decode(bytes_of(many), 1000); }),
                  "announces 4294967295 blocks");
}

TEST(Frames, OfALongMessageMustFitItsHead) {
  const auto complaint = [](std::initializer_list<FrameHeader> headers) {
    std::string bytes;
    for (const FrameHeader& header : headers) bytes += bytes_of(header);
    return thrown<ProtocolError>([&] { decode(bytes + "12345", 1000); });
  };
  using enum FrameKind;
  const FrameHeader head{.kind = kLongRequest, .slot = 3, .body_bytes = 4};
  EXPECT_CONTAINS(complaint({head, {.kind = kPiece, .slot = 3, .body_bytes = 5}}), "past the end");
  EXPECT_CONTAINS(complaint({head, {.kind = kPiece, .slot = 2}}), "no transfer");
  EXPECT_CONTAINS(complaint({head, {.kind = kAbort, .slot = 3}, {.kind = kPiece, .slot = 3}}),
                  "no transfer");
  EXPECT_CONTAINS(complaint({head, head}), "slot 3 is not free");
  EXPECT_CONTAINS(complaint({{.kind = kLongRequest, .slot = 64, .body_bytes = 1}}), "not free");
  EXPECT_CONTAINS(complaint({{.kind = kLongRequest, .slot = 0}}), "is empty");
}

TEST(Frames, AndHellosThatAreMutatedParseOrThrowProtocolError) {
  std::minstd_rand random(3);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  const auto mutate = [&](std::string bytes) {
    for (unsigned left = 1 + random() % 3; left > 0; --left) {
      bytes[random() % bytes.size()] = static_cast<char>(random() >> 8);
    }
    return bytes;
  };
  constexpr int kRounds = 3000;
  int rejected = 0;
  for (int round = 0; round < kRounds; ++round) {
    try {
      Handshake dialler(Role::kDialler, hello("own", 1), false);
      if (round % 2 == 0) {
        const std::string bytes = mutate(golden_request() + golden_request());
        for (const Frame& frame : decode(bytes, 1 + random() % 60)) {
          ASSERT_LE(frame.end, bytes.size()) << "round " << round;
        }
      } else {
        feed(dialler, mutate(greeting(hello("other", 2))), 1 + random() % 60);
      }
    } catch (const ProtocolError&) {
      ++rejected;
    } catch (const Refused&) {
      ++rejected;
    }
  }
  EXPECT_GT(rejected, kRounds / 10);
  EXPECT_LT(rejected, kRounds * 9 / 10);
}

TEST(Notices, ThatAreMalformedAreRefusedAndUnknownOnesPassed) {
  const auto complaint = [](std::string_view digits) {
    return thrown<ProtocolError>([&] { Notice::decode(hex(digits)); });
  };
  EXPECT_CONTAINS(complaint("04 01 61"), "cut short");
  EXPECT_CONTAINS(complaint("04 01 2a 00"), "reserved for globs");
  EXPECT_CONTAINS(complaint("02 00 00"), "1 to 255 bytes");
  EXPECT_CONTAINS(complaint("01 00 11"), "too many addresses");
  EXPECT_CONTAINS(complaint("01 00 01 0100 68"), "port is missing");
  EXPECT_EQ(Notice::decode(hex("07 ffff")).kind, Notice::Kind{7});
}

TEST(Errors, LongTextsKeepBothEndsAndWholeCharacters) {
  std::string text = "<<";
  for (int i = 0; i < 100'000; ++i) text += "€";
  text += '>';
  for (const std::string& padded : {text, "<" + text + ">", "<<" + text + ">>"}) {
    const std::string bytes = encode_error(Error::remote(padded, padded, padded));
    EXPECT_LE(bytes.size(), kMaxContentBytes);
    const std::string kept = decode_error(bytes).what();
    EXPECT_TRUE(kept.starts_with('<') && kept.ends_with('>'));
    EXPECT_NE(kept.find("€ [...] €"), std::string::npos);
  }
}

TEST(Addresses, ParseAsUsersWriteThem) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"127.0.0.1:0", "127.0.0.1:0"},
      {"tcp://node-3.lan:65535", "node-3.lan:65535"},
      {" localhost:080\n", "localhost:80"},
      {"[::1]:5", "[::1]:5"},
      {"tcp://[fe80::1%lo]:5", "[fe80::1%lo]:5"},
      {"unix:///tmp/a b:1", "unix:///tmp/a b:1"},
      {"unix://relative", "unix://relative"}};
  for (const auto& [text, canonical] : cases)
    EXPECT_EQ(Address::parse(text).to_string(), canonical);
}

TEST(Addresses, ThatAreBadSayWhy) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "port is missing"},
      {"host", "port is missing"},
      {"[::1]", "port is missing"},
      {":80", "host is missing"},
      {"host:", "0 to 65535"},
      {"host:65536", "0 to 65535"},
      {"host:-1", "0 to 65535"},
      {"host:80/", "0 to 65535"},
      {"::1:80", "needs brackets"},
      {"http://host:80", "scheme is unknown"},
      {"a b:80", "host is malformed"},
      {{"a\0b:80", 6}, "control character"},
      {"unix://", "it has no path"},
      {"unix://" + std::string(108, 'x'), "longer than the system's 107 bytes"}};
  for (const auto& bad : cases) {
    EXPECT_CONTAINS(thrown<std::invalid_argument>([&] { Address::parse(bad.first); }), bad.second);
  }
}

TEST(Addresses, KnowLoopback) {
  const auto is_loopback = [](const char* text) {
    return resolve(Address::parse(text), /*numeric_only=*/true).at(0).is_loopback();
  };
  for (const char* text : {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1"}) {
    EXPECT_TRUE(is_loopback(text)) << text;
  }
  for (const char* text : {"0.0.0.0:1", "192.0.2.1:1", "[::]:1", "[::ffff:192.0.2.1]:1"}) {
    EXPECT_FALSE(is_loopback(text)) << text;
  }
}

TEST(Names, TakeAnyPrintableTextOfUpTo255Bytes) {
  for (const std::string& name : {std::string("modèle 1/2"), std::string(255, 'x')}) {
    EXPECT_NO_THROW(check_peer_name(name));
    EXPECT_NO_THROW(check_function_name(name));
  }
  for (const std::string& name : {std::string(), std::string(256, 'x'), std::string("a\nb")}) {
    EXPECT_THROW(check_peer_name(name), std::invalid_argument);
    EXPECT_THROW(check_function_name(name), std::invalid_argument);
  }
  EXPECT_THROW(check_peer_name("actor[0]"), std::invalid_argument);
  EXPECT_NO_THROW(check_function_name("actor[0]"));
}

}  // namespace
}  // namespace oxcart::rpc
