// One side of a whole conversation in wire version 1. Every later release must understand these
// very bytes: after the first release, add recordings and change none.

#include <fmt/format.h>

#include <array>
#include <deque>
#include <tuple>

#include "link/call_state.h"
#include "protocol/link_protocol.h"
#include "string_sink.h"
#include "support.h"

namespace oxcart::rpc {
namespace {

// "old" dials and leads. It allows messages of 1 MiB, and has a dead_after of 2^32 ns.
constexpr std::string_view kHello =
    "4f584354 0100 3400  0100 0100 00000000 0100000000000000"
    "0000100000000000 0000100000000000 0000000000000000 0000000001000000 03 6f6c64";

constexpr std::string_view kFirstConnection =
    // Accept: attempt 1, with no stream to resume.
    "4f584354 0200 1900  00 0100000000000000 0000000000000000 0000000000000000"
    // The opening acknowledgement.
    "05 00 ffff 00000000 0000000000000000 0000000000000000"
    "0000000000000000 0000000000000000 0000000000000000 00000000 00000000"
    // Notices: it listens on h:1, and seeks a*.
    "0b 00 ffff 00000000 0000000000000000 0800000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  01 00 01 0300 683a31"
    "0b 00 ffff 00000000 0000000000000000 0500000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  02 02 612a 00"
    // Call 1 to "f", with 256 ns left and priority -1: schema "S" into slot 7, "hi", block "xyz".
    "01 01 0700 01000000 0100000000000000 0200000000000000"
    "3800000000000000 0100000000000000 0001000000000000 ffffffff 00000000"
    "66 53 0300000000000000 0000000000000000 6869 78797a"
    // Call 2 to "g" is long, in transfer slot 5: schema "L", body "body", block "block".
    "07 01 0500 01000000 0100000000000000 0400000000000000"
    "3800000000000000 0200000000000000 ffffffffffffffff 00000000 00000000  67"
    "09 00 0500 00000000 0000000000000000 1300000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000"
    "4c 0500000000000000 0000000000000000 626f"
    // Call 3 to "f" overtakes it, with the schema in slot 7, and is cancelled.
    "01 01 0700 00000000 0000000000000000 0100000000000000"
    "3800000000000000 0300000000000000 ffffffffffffffff 02000000 00000000  66 21"
    "04 00 ffff 00000000 0000000000000000 0000000000000000"
    "3800000000000000 0300000000000000 0000000000000000 00000000 00000000"
    // The connection is cut within the last piece of call 2.
    "09 00 0500 00000000 0000000000000000 0700000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  6479 62";

constexpr std::string_view kSecondConnection =
    // Accept: attempt 2 resumes stream 1, of which it has read 56 bytes.
    "4f584354 0200 1900  00 0200000000000000 0100000000000000 3800000000000000"
    "6c6f636b"
    "05 00 ffff 00000000 0000000000000000 0000000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000"
    // Call 4 is long, and aborted.
    "07 01 0500 00000000 0000000000000000 0000080000000000"
    "3800000000000000 0400000000000000 ffffffffffffffff 00000000 00000000  67"
    "0a 00 0500 00000000 0000000000000000 0000000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000"
    // Answers to the reader's calls 1 to 3: a reply, a long reply and a handler's error.
    "02 00 0700 00000000 0000000000000000 0200000000000000"
    "3800000000000000 0100000000000000 0000000000000000 00000000 03000000  6f6b"
    "08 00 0000 00000000 0000000000000000 0400000000000000"
    "3800000000000000 0200000000000000 0000000000000000 00000000 02000000"
    "09 00 0000 00000000 0000000000000000 0400000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  6c6f6e67"
    "03 00 ffff 00000000 0000000000000000 1200000000000000"
    "3800000000000000 0300000000000000 0000000000000000 00000000 01000000"
    "01 01 01000000 6d 01000000 54 02000000 7462"
    // Notices: unseek a*, found b at h:2, sought by c at h:3, b is gone.
    "0b 00 ffff 00000000 0000000000000000 0500000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  03 02 612a 00"
    "0b 00 ffff 00000000 0000000000000000 0900000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  04 01 62 01 0300 683a32"
    "0b 00 ffff 00000000 0000000000000000 0900000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  05 01 63 01 0300 683a33"
    "0b 00 ffff 00000000 0000000000000000 0400000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000  06 01 62 00"
    // Goodbye, without having read the reader's call 4.
    "06 00 ffff 00000000 0000000000000000 0000000000000000"
    "3800000000000000 0000000000000000 0000000000000000 00000000 00000000";

/// The parameter is the size of a read.
class WireVersion1 : public testing::TestWithParam<std::size_t> {
 protected:
  struct Received {
    Frame frame;
    std::atomic<bool> abandoned{false};
    TimePoint deadline;
  };

  void read_connection(std::string_view digits) {
    const std::string all = hex(kHello) + hex(digits);
    std::string_view bytes = all;
    Handshake handshake(Handshake::Role::kListener, {"new", 2}, false);
    handshake.greet();
    while (handshake.step() == Handshake::Step::kRead && !bytes.empty()) {
      const std::string_view some = bytes.substr(0, std::min(GetParam(), handshake.wanted()));
      handshake.feed(some);
      bytes.remove_prefix(some.size());
    }
    ASSERT_EQ(handshake.step(), Handshake::Step::kDecide);
    EXPECT_EQ(handshake.theirs().name, "old");
    handshake.accept(protocol.accept(handshake.offer(99), now, effects), false);
    const auto decoder = protocol.attach(sink, handshake.agreement(), nullptr, now, effects);
    while (!bytes.empty()) {
      const std::span<char> room = decoder->room();
      const std::size_t count = bytes.copy(room.data(), std::min(GetParam(), room.size()));
      bytes.remove_prefix(count);
      if (std::optional<Frame> frame = decoder->advance(count)) receive(std::move(*frame));
    }
  }

  void receive(Frame frame) {
    if (frame.header.kind == FrameKind::kRequest) {
      Received& request = requests.emplace_back(std::move(frame));
      request.deadline =
          protocol.receive_request(request.frame, request.abandoned, now, effects).value().deadline;
      return;
    }
    protocol.receive(frame, now, effects);
    for (Notice& notice : protocol.take_notices()) notices.push_back(std::move(notice));
  }

  std::shared_ptr<CallState> call() {
    auto call = std::make_shared<CallState>();
    OutgoingCalls::WaiterId turn = 0;
    OutgoingMessage message;
    protocol.outgoing().send(protocol.outgoing().begin({"h"}, call, turn).value(), message, now,
                             effects);
    return call;
  }

  const TimePoint now{1h};
  StringSink sink;
  Effects effects;
  std::deque<Received> requests;
  std::vector<Notice> notices;
  LinkProtocol protocol{"old", {}};
};
INSTANTIATE_TEST_SUITE_P(, WireVersion1, testing::Values(1, 13, 4096));

TEST_P(WireVersion1, IsUnderstood) {
  const std::array calls{call(), call(), call(), call()};
  read_connection(kFirstConnection);
  EXPECT_EQ(protocol.limits().max_message_bytes, 1 << 20);
  EXPECT_EQ(protocol.limits().dead_after, 0x100000000ns);
  ASSERT_EQ(requests.size(), 2);
  EXPECT_FALSE(requests[0].abandoned);
  EXPECT_TRUE(requests[1].abandoned);
  protocol.cut("the recording ends", now, effects);
  read_connection(kSecondConnection);

  std::vector<std::string> seen;
  for (const Received& request : requests) {
    const auto& [header, name, message] =
        std::tie(request.frame.header, request.frame.name, request.frame.message);
    std::string& line = seen.emplace_back(fmt::format(
        "{} {} {} {} {}", header.call, name, header.priority, *message.schema, message.body));
    for (const Block& block : message.blocks) line.append(" ").append(view(block));
  }
  EXPECT_EQ(seen, (std::vector<std::string>{"1 f -1 S hi xyz", "3 f 2 S !", "2 g 0 L body block"}));
  EXPECT_EQ(requests[0].deadline, now + 256ns);
  EXPECT_EQ(requests[1].deadline, kNever);

  ASSERT_EQ(effects.ended.size(), calls.size());
  for (std::size_t i = 0; i < calls.size(); ++i) EXPECT_EQ(effects.ended[i].call, calls[i]);
  EXPECT_EQ(*std::get<Message>(effects.ended[0].outcome).schema, "S");
  EXPECT_EQ(std::get<Message>(effects.ended[0].outcome).body, "ok");
  EXPECT_EQ(std::get<Message>(effects.ended[1].outcome).body, "long");
  const Error& raised = std::get<Error>(effects.ended[2].outcome);
  EXPECT_EQ(raised.kind(), ErrorKind::kRemote);
  EXPECT_EQ(raised.type_name() + raised.what() + raised.traceback(), "Tmtb");
  const Error& lost = std::get<Error>(effects.ended[3].outcome);
  EXPECT_EQ(lost.kind(), ErrorKind::kPeerLost);
  EXPECT_FALSE(lost.may_have_run());

  using enum Notice::Kind;
  const std::vector<Notice> expected{{kListening, {}, {Address::parse("h:1")}},
                                     {kSeek, "a*"},
                                     {kUnseek, "a*"},
                                     {kFound, "b", {Address::parse("h:2")}},
                                     {kSought, "c", {Address::parse("h:3")}},
                                     {kGone, "b"}};
  EXPECT_TRUE(notices == expected);
  EXPECT_EQ(protocol.state(), LinkProtocol::State::kDown);
  EXPECT_TRUE(protocol.was_orderly());
}

}  // namespace
}  // namespace oxcart::rpc
