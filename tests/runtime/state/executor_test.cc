// Sessions and streams in a peer whose host runs its handlers.

#include "fixture.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;

// The test's thread is the host's loop.
class StateOnExecutor : public Witnesses, public testing::Test {
 protected:
  StateOnExecutor() { guest->connect(other.listen()); }

  void expect_on_host() const { EXPECT_EQ(std::this_thread::get_id(), host); }
  void run_tasks(int count) {
    for (int i = 0; i < count; ++i) loop.take()();
  }
  OnClose record_ending_on_host() {
    return [this](const Ints& slots, EndReason reason) {
      expect_on_host();
      endings.put({slots, reason});
    };
  }
  // Its first item has been read, and its next step is queued.
  Stream<std::int64_t> start_endless_stream() {
    guest->define("f", [this]() -> Generator<int> {
      const Counted local(alive);
      for (;;) co_yield 1;
    });
    auto stream = other.stream<std::int64_t>("guest", "f");
    run_tasks(1);
    EXPECT_EQ(stream.next(), 1);
    return stream;
  }

  const std::thread::id host = std::this_thread::get_id();
  Channel<std::function<void()>> loop;
  std::atomic<bool> is_full = false;
  Peer other{{.name = "other", .timeout = kLongEnough}};
  std::unique_ptr<Peer> guest = std::make_unique<Peer>(
      PeerOptions{.name = "guest", .executor = [this](std::function<void()> task) {
                    if (is_full) throw std::length_error("the loop is full");
                    loop.put(std::move(task));
                  }});
};

TEST_F(StateOnExecutor, ASessionsInitialHandlerAndOnCloseRunThere) {
  const auto initial = [this] {
    expect_on_host();
    return 7;
  };
  guest->define("f",
                [this](int state, int digit) {
                  expect_on_host();
                  return append_digit(state, digit);
                },
                {.state = State{.initial = initial, .on_close = record_ending_on_host()}});
  const Session session = other.open("guest", "f");
  const std::vector futures{session.submit<int>(1), session.submit<int>(2), session.submit<int>(3)};
  session.close();
  run_tasks(1);
  loop.take();  // A call that the executor drops leaves the state alone.
  run_tasks(2);
  EXPECT_FALSE(failure_of(futures[1]).may_have_run());
  EXPECT_EQ(futures[2].result(), 713);
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kClosed));
}

TEST_F(StateOnExecutor, EachStepOfAGeneratorIsATask) {
  guest->define("f", [this]() -> Generator<int> {
    for (int i = 1; i <= 2; ++i) {
      co_yield i;
      expect_on_host();
    }
  });
  const auto stream = other.stream<std::int64_t>("guest", "f");
  run_tasks(3);
  EXPECT_THAT(read_items(stream), ElementsAre(1, 2));
}

TEST_F(StateOnExecutor, StartStepAndOnCloseAreTasks) {
  const auto step = [this](const Counters& state) {
    expect_on_host();
    return step_counters(state);
  };
  guest->define("f", Steps{start_counters, step, record_ending_on_host()}, {.batch = Batching{4}});
  const auto stream = other.stream<std::int64_t>("guest", "f", 2);
  run_tasks(4);
  EXPECT_THAT(read_items(stream), ElementsAre(1, 2));
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kClosed));
}

TEST_F(StateOnExecutor, AStreamWhoseStepIsDroppedFailsAndIsDestroyed) {
  const auto stream = start_endless_stream();
  loop.take();
  const Error error = failure_in([&] { stream.next(); });
  EXPECT_THAT(error.what(), testing::HasSubstr("dropped the task"));
  EXPECT_TRUE(error.may_have_run());
  EXPECT_TRUE(eventually([this] { return alive == 0; }));
}

TEST_F(StateOnExecutor, OnCloseRunsEvenIfTheExecutorThrows) {
  guest->define(
      "f", append_digit,
      {.state = State{.initial = 0, .max_sessions = 1, .on_close = [this](const Ints&, EndReason) {
                        ++alive;
                      }}});
  is_full = true;
  other.open("guest", "f").close();
  const Session next = other.open("guest", "f");  // It waits for the slot.
  EXPECT_EQ(alive, 1);
}

TEST_F(StateOnExecutor, DestroyingThePeerEndsEverythingWithoutTheLoop) {
  const auto stream = start_endless_stream();
  guest->define("g", append_digit, {.state = State{.initial = 0, .on_close = record_ending()}});
  const Session session = other.open("guest", "g");
  guest = nullptr;
  EXPECT_EQ(alive, 0);
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kUndefined));
  EXPECT_EQ(failure_in([&] { stream.next(); }).kind(), ErrorKind::kPeerLost);
}

}  // namespace
}  // namespace oxcart::test
