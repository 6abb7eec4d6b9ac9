#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "../runtime/typed_peers.h"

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

}  // namespace
}  // namespace oxcart::test
