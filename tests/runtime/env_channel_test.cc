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

TEST(EnvChannel, CarriesOrdersAndAnswersWithNotesOfAnySize) {
  EnvChannel board(3, 2);
  board.make_batch(3);
  EnvWorkerChannel desk(board.fd(), 1);
  for (const std::size_t size : {0, 10, 100'000, 5}) {
    const std::string note(size, 'x');
    board.order(Envs{2}, std::array<std::string_view, 1>{note});
    EXPECT_FALSE(board.wait(1, kAtOnce));
    EXPECT_THROW(board.order(Envs{0, 2}), std::invalid_argument);
    EXPECT_EQ(board.busy(), Envs{2});

    const EnvWorkerChannel::Order order = desk.next();
    ++desk.batch()[order.env];
    desk.answer(order.note + order.note);
    EXPECT_TRUE(board.wait(1, kAtOnce));
    EXPECT_EQ(board.take(2), note + note);
  }
  EXPECT_EQ(board.batch()[2], 4);
}

TEST(EnvChannel, ANewWorkerTakesTheDeskOfOneThatDiedInAnOrder) {
  EnvChannel board(3, 1);
  board.order(Envs{2, 0, 1});
  {
    EnvWorkerChannel dying(board.fd(), 0);
    dying.next();
    dying.fail("why");
    dying.next();
  }
  EXPECT_TRUE(board.wait(3, kAtOnce));
  EXPECT_EQ(board.failed(), Envs{2});
  EXPECT_EQ(board.stall(0).value().env, 0);
  EXPECT_EQ(board.dismiss(0), (Envs{0, 1}));

  board.order(Envs{1});
  EXPECT_EQ(EnvWorkerChannel(board.fd(), 0).next().env, 1);
  EXPECT_EQ(board.take(2), "why");
}

}  // namespace
}  // namespace oxcart
