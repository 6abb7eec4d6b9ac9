#include <algorithm>
#include <span>
#include <utility>

#include "../batching/trees.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

using Gifts = TwoPeers;

constexpr ElementType kBytes = ElementType::kUInt8;

// `give` takes an array only if it succeeds.
// NOLINTBEGIN(bugprone-use-after-move)

TEST_F(Gifts, ArriveAsArraysAndGoOnce) {
  const Array expected = counting_array({10'000});
  server.define("echo", [](const Array& x) { return x; });
  Array array = client.allocate("server", expected.sizes, ElementType::kInt64);
  std::ranges::copy(expected.elements<std::int64_t>(), array.elements<std::int64_t>().begin());
  const Gift gift = give(std::move(array));
  EXPECT_THROW(array.elements<std::int64_t>(), std::invalid_argument);
  EXPECT_THAT([&] { client.publish("topic", gift); },
              ThrowsMessage<EncodeError>(HasSubstr("can only go in a call")));
  EXPECT_TRUE(same(client.call("server", "echo", gift), leaf(expected)));
  EXPECT_THAT([&] { client.call("server", "echo", gift); },
              ThrowsMessage<EncodeError>(HasSubstr("only once")));
}

TEST_F(Gifts, AreRefusedWhileTheArrayHasACopy) {
  Array array = client.allocate("server", {4}, kBytes);
  Array other = array;
  EXPECT_THAT([&] { give(std::move(array)); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("handle")));
  other = {};
  EXPECT_NO_THROW(give(std::move(array)));
  EXPECT_THAT([] { give(counting_array({4})); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("from a peer's allocate")));
}

// NOLINTEND(bugprone-use-after-move)

TEST_F(Gifts, AreTheSameMemoryAtBothEnds) {
  server.define("mark", [](Array x) { x.elements<std::uint8_t>()[12'345] = 7; });
  Array array = client.allocate("server", {1 << 20}, kBytes);
  const std::span<std::uint8_t> bytes = array.elements<std::uint8_t>();
  bytes[12'345] = 0;
  const Gift gift = give(std::move(array));
  client.call("server", "mark", gift);
  EXPECT_EQ(bytes[12'345], 7);
}

TEST_F(Gifts, AHandlerDoesNotWaitForACallerThatHasLeft) {
  server.define("size", [this] { return server.allocate("gone", {5}, kBytes).nbytes(); });
  EXPECT_EQ(client.call<int>("server", "size"), 5);
}

TEST_F(Gifts, NorDoesOneThatHasAwaitedACall) {
  client.define("later", [this](Reply<int> reply) { replies.put(std::move(reply)); });
  server.define("size", [this]() -> Future<std::int64_t> {
    const int size = co_await server.submit<int>("client", "later");
    co_return server.allocate("gone", {size}, kBytes).sizes[0];
  });
  const auto size = client.submit<int>("server", "size");
  Reply<int> reply = replies.take();
  reply(5);
  EXPECT_EQ(size.result(), 5);
}

}  // namespace
}  // namespace oxcart::test
