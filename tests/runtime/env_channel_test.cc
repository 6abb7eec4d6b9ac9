#include "oxcart/env_channel.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <stdexcept>
#include <string>

namespace oxcart {
namespace {

using Envs = std::vector<std::size_t>;

constexpr rpc::TimePoint kAtOnce{};

TEST(EnvChannel, CarriesCommandsAndAnswersWithNotesOfAnySize) {
  EnvChannel channel(3, 2);
  channel.make_batch(3);
  EnvWorkerChannel worker_channel(channel.fd(), 1);
  for (const std::size_t size : {0, 10, 100'000, 5}) {
    const std::string note(size, 'x');
    channel.send(Envs{2}, std::array<std::string_view, 1>{note});
    EXPECT_FALSE(channel.wait(1, kAtOnce));
    EXPECT_THROW(channel.send(Envs{0, 2}), std::invalid_argument);
    EXPECT_EQ(channel.busy(), Envs{2});

    const EnvWorkerChannel::Command command = worker_channel.next();
    ++worker_channel.batch()[command.env];
    worker_channel.answer(command.note + command.note);
    EXPECT_TRUE(channel.wait(1, kAtOnce));
    EXPECT_EQ(channel.take(2), note + note);
  }
  EXPECT_EQ(channel.batch()[2], 4);
}

TEST(EnvChannel, ANewWorkerTakesThePlaceOfOneThatDiedInACommand) {
  EnvChannel channel(3, 1);
  channel.send(Envs{2, 0, 1});
  {
    EnvWorkerChannel dying(channel.fd(), 0);
    dying.next();
    dying.fail("why");
    dying.next();
  }
  EXPECT_TRUE(channel.wait(3, kAtOnce));
  EXPECT_EQ(channel.failed(), Envs{2});
  EXPECT_EQ(channel.stall(0).value().env, 0);
  EXPECT_EQ(channel.reset_worker(0), (Envs{0, 1}));

  channel.send(Envs{1});
  EXPECT_EQ(EnvWorkerChannel(channel.fd(), 0).next().env, 1);
  EXPECT_EQ(channel.take(2), "why");
}

}  // namespace
}  // namespace oxcart
