// What each end knows of a call's deadline, and of how it ended.

#include "protocol_pair.h"
#include "raw_peer.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

// Cuts after `offset` bytes, for 3 s. Returns whether the request had so many.
bool resend_after(std::size_t offset, const std::string& body) {
  ProtocolPair pair(Limits{});
  pair.open();
  const TimePoint deadline = pair.now + 5s;
  pair.call("f", body, {.deadline = deadline});
  const bool was_cut = pair.to_server(offset) == offset;
  pair.cut();
  pair.now += 3s;
  pair.open();
  pair.deliver();
  EXPECT_EQ(pair.server.served.at(0).arrival.deadline, deadline) << offset;
  return was_cut;
}

TEST(TimeLeft, IsAllThatAResentRequestCarriesWhereverItWasCut) {
  for (std::size_t offset = 0; resend_after(offset, "body"); ++offset) ASSERT_FALSE(HasFailure());
  const std::string long_body = noise(kMaxContentBytes + 10);
  for (std::size_t offset = 0; offset < 130; ++offset) ASSERT_TRUE(resend_after(offset, long_body));
}

TEST(TimeLeft, CountsFromTheHeadOfALongRequest) {
  ProtocolPair pair(Limits{});
  pair.open();
  const TimePoint deadline = pair.now + 5s;
  pair.call("f", noise(3 * kMaxContentBytes), {.deadline = deadline});
  while (pair.to_server(kMaxContentBytes) > 0) pair.now += 1s;
  EXPECT_EQ(pair.server.served.at(0).arrival.deadline, deadline);
}

class Outcomes : public OverEachTransport {
 protected:
  Outcomes() { link(client, server); }

  static Request::Status final_status(const Request& request) {
    // As of its arrival, so that only the caller's word counts.
    EXPECT_TRUE(eventually([&] { return !request.wanted(request.arrival()); }));
    return request.status(request.arrival());
  }

  TestNode server{options("server")};
  TestNode client{options("client", {.max_message_bytes = 1000, .max_queued_bytes = 1})};
};
INSTANTIATE_FOR(Outcomes, "tcp", "shm");

TEST_P(Outcomes, SayWhyARequestIsNotWanted) {
  const Future cancelled = client.submit("server", "a", {}, kLongTimeout);
  const std::unique_ptr<Request> first = server.inbox->take();
  EXPECT_EQ(first->status(first->arrival()), Request::Status::kWanted);
  EXPECT_EQ(first->status(first->arrival() + kLongTimeout), Request::Status::kExpired);
  cancelled.cancel();
  EXPECT_EQ(final_status(*first), Request::Status::kCancelled);

  client.submit("server", "b", {}, 20ms);
  EXPECT_EQ(final_status(*server.inbox->take()), Request::Status::kExpired);

  RawPeer raw(server.listen(any_address()), transport() == "shm");
  raw.send(
      std::string(bytes_of(FrameHeader{
          .kind = FrameKind::kRequest, .name_bytes = 1, .call = 1, .timeout_ns = kNoTimeout})) +
      "c");
  const std::unique_ptr<Request> orphan = server.inbox->take();
  raw.send(bytes_of(FrameHeader{.kind = FrameKind::kGoodbye}));
  EXPECT_EQ(final_status(*orphan), Request::Status::kCallerLost);
}

TEST_P(Outcomes, AreEachCountedOnceAndOutlastTheLink) {
  const auto fail_with = [&](const Error& error) {
    const Future future = client.submit("server", "f", {}, kLongTimeout);
    server.inbox->take()->fail(error);
    failure_of(future);
  };
  const Future good = client.submit("server", "f", {}, kLongTimeout);
  echo(*server.inbox->take());
  reply_to(good);
  fail_with(Error::remote("T", "m", "tb"));
  fail_with({ErrorKind::kNoSuchFunction, "no"});
  EXPECT_THROW(client.submit("server", "f", text(noise(2000)), kLongTimeout), Error);

  const Future cancelled = client.submit("server", "f", {}, kLongTimeout);
  const std::unique_ptr<Request> late = server.inbox->take();
  EXPECT_THROW(client.submit("server", "f", {}, 1ms), Error);  // It has no credit.
  cancelled.cancel();
  echo(*late);
  failure_of(client.submit("nobody", "f", {}, 5ms));
  failure_of(client.submit("nobody-*", "f", {}, 5ms));

  const Future lost = client.submit("server", "f", {}, kLongTimeout);
  const std::unique_ptr<Request> held = server.inbox->take();
  EXPECT_EQ(server.stats().calls_refused, 1);
  server.stop();
  failure_of(lost);

  const CallStats stats = client.stats().calls.at("f");
  EXPECT_EQ(stats.succeeded, 1);
  EXPECT_EQ(stats.failed, 2);
  EXPECT_EQ(stats.refused, 2);
  EXPECT_EQ(stats.cancelled, 1);
  EXPECT_EQ(stats.timed_out, 2);
  EXPECT_EQ(stats.lost, 1);
  EXPECT_EQ(stats.latency.count, 5);
  EXPECT_GE(stats.latency.longest, 5ms);
}

TEST_P(Outcomes, OfMadeUpNamesAreCountedTogether) {
  for (std::size_t i = 0; i < NodeStats::kMaxFunctions + 10; ++i) {
    failure_of(client.submit("server", "discard-" + std::to_string(i), {}, kLongTimeout));
  }
  const NodeStats stats = client.stats();
  EXPECT_LE(stats.calls.size(), NodeStats::kMaxFunctions + 1);
  EXPECT_GE(stats.calls.at(std::string(NodeStats::kOtherFunctions)).failed, 10);
}

}  // namespace
}  // namespace oxcart::rpc
