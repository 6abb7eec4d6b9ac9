#include <ATen/ops/arange.h>

#include "../runtime/typed_peers.h"
#include "tensors.h"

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

TEST_F(Gifts, AreWholeTensorsFromAllocate) {
  const auto refusal = [](const at::Tensor& tensor) {
    return thrown<std::invalid_argument>([&] { give(tensor); });
  };
  for (const at::Tensor& other : {at::Tensor(), at::arange(2), at::arange(2).to_sparse()}) {
    EXPECT_THAT(refusal(other), HasSubstr("only a tensor from a peer's allocate"));
  }
  const at::Tensor tensor = client.allocate("server", 4);
  EXPECT_EQ(tensor.scalar_type(), at::kFloat);
  EXPECT_THAT(refusal(tensor.view({2, 2})), HasSubstr("not a view"));
  give(tensor);
  EXPECT_THAT(refusal(tensor), HasSubstr("has been given to 'server'"));
  EXPECT_THROW(client.allocate("server", tensor.sizes(), at::kQInt8), std::invalid_argument);
}

}  // namespace
}  // namespace oxcart::test
