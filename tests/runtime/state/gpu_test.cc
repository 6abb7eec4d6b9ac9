// State on a device whose work happens only when something waits for it. So a copy that follows no
// event reads poison.

#include <array>

#include "../../batching/fake_accelerator.h"
#include "fixture.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;

struct FakeGpus {
  InstalledFake fake;
  std::array<Channel<bool>, 2> gates;
};

class StateOnGpu : public FakeGpus, public WitnessedPeers {
 protected:
  enum class Action : std::uint8_t { kWaitAtGate0, kWaitAtGate1, kNegate, kNegateAndShow };

  // Each call negates the state, and reports the device that it was on.
  void define(std::optional<Batching> batch, const std::vector<ArrayDevice>& devices) {
    const auto negate = [this](const Array& state, Action action) {
      EXPECT_EQ(state.device, fake->current());
      paused.put({state.device.index()});
      if (action < Action::kNegate) gates.at(static_cast<std::size_t>(action)).take();
      const Array next = fake->negate(state);
      return std::pair(next, action == Action::kNegateAndShow ? next : Array());
    };
    server.define("f", negate,
                  {.batch = std::move(batch),
                   .workers = devices.size(),
                   .devices = devices,
                   .state = State{Array::of(Ints{1, 2})}});
  }

  // Runs one session's calls on one worker and then on the other. Returns their devices.
  Ints change_workers(Action first) {
    const std::vector others{open(), open()};
    const Session session = open();
    const auto holds_one = others[0].submit(Action::kWaitAtGate0);
    paused.take();
    session.call(first);
    const Ints before = paused.take();
    const auto holds_other = others[1].submit(Action::kWaitAtGate1);
    paused.take();
    gates[0].put(true);
    session.call(Action::kNegate);
    const Ints after = paused.take();
    EXPECT_THAT(session.call<Ints>(Action::kNegateAndShow), ElementsAre(-1, -2));
    paused.take();
    gates[1].put(true);
    holds_other.result();
    return {before.at(0), after.at(0)};
  }

  const std::array<std::optional<Batching>, 2> batchings{std::nullopt, Batching{1}};
};

TEST_F(StateOnGpu, ItStaysThereBetweenCalls) {
  for (const auto& batch : batchings) {
    define(batch, {gpu(1)});
    const FakeAccelerator::Counts before = fake->counts();
    const Session session = open();
    for (int i = 0; i < 4; ++i) session.call(Action::kNegate);
    EXPECT_EQ(fake->counts().uploads, before.uploads);
    EXPECT_EQ(fake->counts().downloads, before.downloads);
    EXPECT_THAT(session.call<Ints>(Action::kNegateAndShow), ElementsAre(-1, -2));
    EXPECT_THAT(session.call<Ints>(Action::kNegateAndShow), ElementsAre(1, 2));
    session.call(Action::kNegate);
    session.reset();
    EXPECT_THAT(session.call<Ints>(Action::kNegateAndShow), ElementsAre(-1, -2));
    server.undefine("f");
  }
}

TEST_F(StateOnGpu, AWorkersStreamFollowsThatOfTheLastCall) {
  for (const auto& batch : batchings) {
    define(batch, {gpu(1), gpu(1)});
    for (const Action first : {Action::kNegate, Action::kNegateAndShow}) {
      EXPECT_THAT(change_workers(first), ElementsAre(1, 1));
    }
    server.undefine("f");
  }
}

TEST_F(StateOnGpu, ItFollowsACallToAnotherDevice) {
  for (const auto& batch : batchings) {
    define(batch, {gpu(0), gpu(1)});
    for (const Action first : {Action::kNegate, Action::kNegateAndShow}) {
      EXPECT_THAT(change_workers(first), testing::UnorderedElementsAre(0, 1));
    }
    server.undefine("f");
  }
}

TEST_F(StateOnGpu, AResultThatCannotBeDownloadedLeavesIt) {
  for (const auto& batch : batchings) {
    define(batch, {gpu(0)});
    const Session session = open();
    fake->fail_waits(true);
    EXPECT_THAT(failure_of(session.submit(Action::kNegateAndShow)).what(),
                testing::HasSubstr("fell off the bus"));
    fake->fail_waits(false);
    EXPECT_THAT(session.call<Ints>(Action::kNegateAndShow), ElementsAre(-1, -2));
    server.undefine("f");
  }
}

TEST_F(StateOnGpu, StepsUploadOnlyTheArgumentsOfStart) {
  const auto step = [this](const Array& state) {
    EXPECT_EQ(state.device, gpu(1));
    const Array next = fake->negate(state);
    return std::tuple(next, next, false);
  };
  server.define("f", Steps{[](const Array& x) { return x; }, step},
                {.batch = Batching{2, Duration::max()}, .devices = {gpu(1)}});
  const std::vector both{stream(3), stream(5)};
  EXPECT_THAT(read_items(both[0], 3), ElementsAre(-3, 3, -3));
  EXPECT_THAT(read_items(both[1], 3), ElementsAre(-5, 5, -5));
  EXPECT_EQ(fake->counts().uploads, 1);
}

}  // namespace
}  // namespace oxcart::test
