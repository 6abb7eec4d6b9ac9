#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "../runtime/typed_peers.h"
#include "oxcart/tree/detail/framework.h"

namespace oxcart::test {
namespace {

using Modes = TwoPeers;

TEST_F(Modes, HandlersRunWithGradientsOff) {
  server.define("turn_on", [] {
    const bool were_on = c10::GradMode::is_enabled();
    c10::GradMode::set_enabled(true);
    return were_on;
  });
  EXPECT_FALSE(client.call<bool>("server", "turn_on"));
  EXPECT_FALSE(client.call<bool>("server", "turn_on"));
}

TEST_F(Modes, ACoroutineKeepsItsTorchModesToItself) {
  define_later();
  client.define("f", [this](bool infers) -> Future<bool> {
    if (!infers) co_return c10::InferenceMode::is_enabled();
    {
      const c10::InferenceMode inference;
      co_await client.submit("server", "later");
      EXPECT_TRUE(c10::InferenceMode::is_enabled());
    }
    co_return c10::GradMode::is_enabled();
  });
  const auto inferring = server.submit<bool>("client", "f", true);
  const Reply<int> reply = replies.take();
  EXPECT_FALSE(server.call<bool>("client", "f", false));
  reply(1);
  EXPECT_FALSE(inferring.result());
}

TEST_F(Modes, AnExecutorsThreadGetsItsGradientsBack) {
  Channel<std::function<void()>> loop;
  Peer guest({.name = "guest", .executor = [&loop](auto task) { loop.put(std::move(task)); }});
  guest.define("f", [] { return c10::GradMode::is_enabled(); });
  const auto future = guest.submit<bool>("guest", "f");
  loop.take()();
  EXPECT_FALSE(future.result());
  EXPECT_TRUE(c10::GradMode::is_enabled());
}

TEST(Threads, ACopyUsesAsManyAsTorchDoes) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  EXPECT_EQ(Framework::current().thread_count(), 3);
  at::set_num_threads(threads);
}

}  // namespace
}  // namespace oxcart::test
