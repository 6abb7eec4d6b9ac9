#include <ATen/ops/arange.h>

#include "oxcart/tree/torch_bridge.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

using Gifts = TwoPeers;

TEST_F(Gifts, ArriveAsTensorsAndGoOnce) {
  constexpr std::int64_t kSize = 10'000;
  server.define("echo", [](const at::Tensor& x) { return x; });
  const at::Tensor tensor = client.allocate("server", {kSize}, at::kLong).copy_(at::arange(kSize));
  const Gift gift = give(tensor);
  EXPECT_THAT([&] { tensor.sum(); }, ThrowsMessage<c10::Error>(HasSubstr("has been given")));
  EXPECT_THAT([&] { client.publish("topic", gift); },
              ThrowsMessage<EncodeError>(HasSubstr("can only go in a call")));
  EXPECT_TRUE(client.call<at::Tensor>("server", "echo", gift).equal(at::arange(kSize)));
  EXPECT_THAT([&] { client.call("server", "echo", gift); },
              ThrowsMessage<EncodeError>(HasSubstr("only once")));
}

TEST_F(Gifts, AreTheSameMemoryAtBothEnds) {
  server.define("mark", [](const at::Tensor& x) { x.fill_(7); });
  const at::Tensor tensor = client.allocate("server", {1 << 20}, at::kByte).zero_();
  const std::uint8_t* const bytes = tensor.data_ptr<std::uint8_t>();
  client.call("server", "mark", give(tensor));
  EXPECT_EQ(bytes[12'345], 7);
}

TEST_F(Gifts, AreRefusedWhileTheTensorHasAnotherHandle) {
  const at::Tensor tensor = client.allocate("server", {4});
  at::Tensor other = tensor;
  EXPECT_THAT([&] { give(tensor); }, ThrowsMessage<std::invalid_argument>(HasSubstr("handle")));
  other.reset();
  EXPECT_NO_THROW(give(tensor));
}

TEST_F(Gifts, AHandlerDoesNotWaitForACallerThatHasLeft) {
  server.define("size", [this] { return server.allocate("gone", {5}).numel(); });
  EXPECT_EQ(client.call<int>("server", "size"), 5);
}

TEST_F(Gifts, NorDoesOneThatHasAwaitedACall) {
  client.define("later", [this](Reply<int> reply) { replies.put(std::move(reply)); });
  server.define("size", [this]() -> Future<std::int64_t> {
    const int size = co_await server.submit<int>("client", "later");
    co_return server.allocate("gone", {size}).numel();
  });
  const auto size = client.submit<int>("server", "size");
  Reply<int> reply = replies.take();
  reply(5);
  EXPECT_EQ(size.result(), 5);
}

}  // namespace
}  // namespace oxcart::test
