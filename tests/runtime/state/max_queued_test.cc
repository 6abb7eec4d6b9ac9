// Refusing calls while a function's queue is full.

#include "fixture.h"

namespace oxcart::test {
namespace {

using MaxQueued = TwoPeers;

TEST_F(MaxQueued, ABurstFillsTheWorkersAndTheQueueAndTheRestIsRefused) {
  const auto permits = std::make_shared<Channel<int>>();
  server.define("take", [permits] { return permits->take(); }, {.workers = 2, .max_queued = 1});
  std::vector<Future<int>> accepted;
  accepted.reserve(3);
  for (int i = 0; i < 3; ++i) accepted.push_back(client.submit<int>("server", "take"));
  const Error refusal = failure_of(client.submit<int>("server", "take"));
  EXPECT_EQ(refusal.kind(), ErrorKind::kOverloaded);
  EXPECT_FALSE(refusal.may_have_run());
  EXPECT_THAT(refusal.what(), testing::HasSubstr("max_queued=1"));
  for (int i = 0; i < 3; ++i) permits->put(7);
  for (const Future<int>& call : accepted) EXPECT_EQ(call.result(), 7);
  EXPECT_EQ(server.stats().functions.at("take").refused, 1);
}

TEST_F(MaxQueued, UnderAFloodEachCallRunsOrIsRefused) {
  const auto runs = std::make_shared<std::atomic<std::uint64_t>>(0);
  server.define("count", [runs] { ++*runs; }, {.workers = 2, .max_queued = 4});
  std::vector<Future<void>> calls;
  calls.reserve(1000);
  for (int i = 0; i < 1000; ++i) calls.push_back(client.submit<void>("server", "count"));
  std::uint64_t refused = 0;
  for (const Future<void>& call : calls) {
    try {
      call.result();
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), ErrorKind::kOverloaded);
      ++refused;
    }
  }
  EXPECT_EQ(*runs + refused, calls.size());
  EXPECT_EQ(server.stats().functions.at("count").refused, refused);
}

}  // namespace
}  // namespace oxcart::test
