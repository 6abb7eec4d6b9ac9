// When the core calls a framework's hooks. What libtorch's do is in tests/libtorch.

#include "../batching/fake_framework.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

class Hooks : FakeFramework::Installed, public TwoPeers {};

TEST_F(Hooks, EachHandlerStartsOnAPreparedWorkerWithGradientsOff) {
  server.define("turn_on", [] {
    EXPECT_TRUE(FakeFramework::is_worker);
    return std::exchange(FakeFramework::gradients, true);
  });
  EXPECT_FALSE(client.call<bool>("server", "turn_on"));
  EXPECT_FALSE(client.call<bool>("server", "turn_on"));
}

TEST_F(Hooks, ACoroutineKeepsItsModesToItself) {
  define_later();
  const auto wait_without_gradients = [this]() -> Future<bool> {
    FakeFramework::gradients = false;
    co_await client.submit("server", "later");
    co_return FakeFramework::gradients;
  };
  const Future<bool> future = wait_without_gradients();
  EXPECT_TRUE(FakeFramework::gradients);
  replies.take()(1);
  EXPECT_FALSE(future.result());
}

TEST_F(Hooks, AnErrorOfTheFrameworkIsARuntimeError) {
  server.define("f", [] { throw FakeFramework::Failure(); });
  const Error error = failure_of(client.submit("server", "f"));
  EXPECT_EQ(error.type_name(), "RuntimeError");
  EXPECT_STREQ(error.what(), "the message");
}

}  // namespace
}  // namespace oxcart::test
