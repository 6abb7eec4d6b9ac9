// Notices hold no credit, so a peer stops reading them while too many wait for its I/O thread.

#include "protocol/credit.h"
#include "protocol/notice.h"
#include "raw_peer.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

TEST(NoticeFloods, AreReadNoFasterThanTheyAreDealtWith) {
  std::atomic<bool> is_stalled{false};
  TestNode server({.name = "server", .limits = {.max_total_queued_bytes = 1}});
  RawPeer raw(server.listen("127.0.0.1:0"), /*shared_memory=*/true);
  const auto received = [&] { return server.link("raw").value().traffic.bytes_received; };

  // The I/O thread runs the callbacks of the calls that it times out.
  const auto stall = [&is_stalled, tester = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == tester) return;
    is_stalled = true;
    eventually([&] { return !is_stalled; });
  };
  while (!is_stalled) {
    server.submit("nobody", "f", {}, 5ms).on_done(stall);
    std::this_thread::sleep_for(20ms);
  }

  const std::string body = Notice{Notice::Kind::kUnseek, std::string(200, 'x')}.encode();
  const FrameHeader header{.kind = FrameKind::kNotice, .body_bytes = body.size()};
  std::string flood;
  while (flood.size() < 3 * kMaxUngrantedBytes) flood.append(bytes_of(header)).append(body);
  const std::uint64_t before = received();
  raw.send(flood);
  for (int i = 0; i < 100; ++i) server.poll();
  EXPECT_GT(received(), before);
  EXPECT_LT(received() - before, kMaxUngrantedBytes + 1000);

  is_stalled = false;
  EXPECT_TRUE(eventually([&] { return received() == before + flood.size(); }));
}

}  // namespace
}  // namespace oxcart::rpc
