// A peer inside a host: on its executor, and ended from any thread.

#include <atomic>
#include <future>
#include <memory>
#include <thread>

#include "../batching/fake_framework.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// The test's thread is the host's loop.
class Guest : public testing::Test {
 protected:
  void start(Executor executor) {
    guest = std::make_unique<Peer>(PeerOptions{.name = "guest", .executor = std::move(executor)});
    guest->connect(other.listen());
  }
  void start_on_loop() {
    start([this](std::function<void()> task) { loop.put(std::move(task)); });
  }

  Channel<std::function<void()>> loop;
  Peer other{{.name = "other", .timeout = kLongEnough}};
  std::unique_ptr<Peer> guest;
};

TEST_F(Guest, HandlersCallbacksAndCoroutinesRunOnTheExecutor) {
  const FakeFramework::Installed framework;
  start_on_loop();
  Channel<Reply<>> replies;
  other.define("later", [&replies](Reply<> reply) { replies.put(std::move(reply)); });
  guest->define("f", [this, host = std::this_thread::get_id()]() -> Future<bool> {
    EXPECT_EQ(std::this_thread::get_id(), host);
    EXPECT_FALSE(FakeFramework::gradients);
    co_await guest->submit("other", "later");
    co_return std::this_thread::get_id() == host;
  });
  const auto future = other.submit<bool>("guest", "f");
  loop.take()();
  EXPECT_TRUE(FakeFramework::gradients);
  replies.take()();
  loop.take()();
  EXPECT_TRUE(future.result());
}

TEST_F(Guest, ABatchFillsWhileTheExecutorIsBusy) {
  start_on_loop();
  guest->define("f", [](const Each<int>& x) { return x.size(); }, {.batch = Batching{8}});
  const auto first = other.submit<int>("guest", "f", 0);
  const std::function<void()> first_run = loop.take();
  for (int i = 0; i < 2; ++i) other.submit("guest", "f", i);
  const auto last = other.submit<int>("guest", "f", 2);
  while (guest->stats().functions.at("f").queued < 3) std::this_thread::sleep_for(1ms);
  first_run();
  loop.take()();
  EXPECT_EQ(first.result(), 1);
  EXPECT_EQ(last.result(), 3);
}

TEST_F(Guest, ACallThatTheExecutorDropsOrThatIsGivenUpNeverRuns) {
  start_on_loop();
  guest->define("f", [] { ADD_FAILURE(); });
  const auto dropped = other.submit("guest", "f");
  loop.take();
  EXPECT_THAT(failure_of(dropped).what(), HasSubstr("its executor dropped the task"));
  EXPECT_FALSE(failure_of(dropped).may_have_run());

  const auto cancelled = other.submit("guest", "f");
  const std::function<void()> task = loop.take();
  cancelled.cancel();
  other.submit("guest", "sync").wait();
  task();
}

TEST_F(Guest, AnExecutorMayThrowOrRunTasksInPlace) {
  std::atomic<bool> is_full = true;
  start([&is_full](const std::function<void()>& task) {
    if (is_full) throw std::length_error("the queue is full");
    task();
  });
  guest->define("f", [] { return 1; });
  EXPECT_STREQ(failure_of(other.submit("guest", "f")).what(),
               "'f' did not run: its executor threw: the queue is full");
  is_full = false;
  EXPECT_EQ(other.call<int>("guest", "f"), 1);
  guest.reset();
}

TEST_F(Guest, AHandlerOnTheExecutorThatCallsItsOnlyWorkerIsToldSo) {
  start_on_loop();
  guest->define("f", [this] { guest->call<void>("guest", "f"); });
  const auto future = other.submit("guest", "f");
  loop.take()();
  EXPECT_THAT(failure_of(future).what(), HasSubstr("would deadlock"));
}

TEST_F(Guest, TheLoopMayDestroyThePeerWithTasksUnrun) {
  start_on_loop();
  guest->define("f", [] { ADD_FAILURE(); });
  const auto future = other.submit("guest", "f");
  const std::function<void()> task = loop.take();
  guest.reset();
  task();
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kPeerLost);
}

TEST_F(Guest, AHandlerOnTheExecutorMayDestroyItsPeer) {
  start_on_loop();
  guest->define("end", [this] { guest.reset(); });
  const auto future = other.submit("guest", "end");
  loop.take()();
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kPeerLost);
}

TEST_F(Guest, AHandlerOrACallbackMayDestroyItsPeer) {
  const auto ended = std::make_shared<Channel<bool>>();
  const auto end = [this, ended] {
    guest.reset();
    ended->put(true);
  };
  start(nullptr);
  guest->define("end", end, {.workers = 3});
  other.submit("guest", "end");
  ended->take();

  start(nullptr);
  const auto future = guest->submit("nobody", "f");
  future.add_done_callback([end](const auto&) { end(); });
  future.cancel();
  ended->take();
  EXPECT_EQ(guest, nullptr);
}

TEST_F(Guest, ItWaitsForOtherHandlersWhoeverDestroysIt) {
  const Executor on_new_threads = [](auto task) { std::thread(std::move(task)).detach(); };
  for (const Executor& executor : {Executor(), on_new_threads}) {
    for (const bool from_callback : {false, true}) {
      const auto events = std::make_shared<Channel<std::string>>();
      start(executor);
      guest->define("linger", [events] {
        events->put("started");
        std::this_thread::sleep_for(300ms);
        events->put("finished");
      });
      const auto end = [this, events] {
        guest.reset();
        events->put("destroyed");
      };
      guest->define("end", end);
      const auto pending = guest->submit("nobody", "f");
      if (from_callback) pending.add_done_callback([end](const auto&) { end(); });
      other.submit("guest", "linger");
      EXPECT_EQ(events->take(), "started");
      from_callback ? void(pending.cancel()) : void(other.submit("guest", "end"));
      EXPECT_EQ(events->take(), "finished");
      EXPECT_EQ(events->take(), "destroyed");
    }
  }
}

TEST_F(Guest, TheDestructorWaitsForHandlersAndCallbacksWhereCloseDoesNot) {
  start(nullptr);
  Channel<bool> started;
  std::promise<void> closed;
  std::atomic<int> finished = 0;
  const auto linger = [&, go = closed.get_future().share()] {
    started.put(true);
    go.wait();
    std::this_thread::sleep_for(200ms);
    ++finished;
  };
  guest->define("linger", linger);
  guest->submit("nobody", "f").add_done_callback([linger](const auto&) { linger(); });
  other.submit("guest", "linger");
  started.take();
  guest->close();
  closed.set_value();
  guest.reset();
  EXPECT_EQ(finished, 2);
}

TEST_F(Guest, ACoroutineWhoseTaskIsUnrunEndsWithThePeer) {
  start_on_loop();
  const auto call_nobody = [peer = guest.get()]() -> Future<void> {
    co_await peer->submit("nobody", "f");
  };
  const Future<void> future = call_nobody();
  guest.reset();
  ASSERT_TRUE(future.done());
  loop.take()();
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kCancelled);
}

TEST_F(Guest, AHandlerThatDrainsItsPeerIsAnsweredLikeTheCallsBehindIt) {
  const Executor on_new_threads = [](auto task) { std::thread(std::move(task)).detach(); };
  other.define("ping", [] {});
  for (const Executor& executor : {Executor(), on_new_threads}) {
    start(executor);
    Channel<bool> go_on;
    Channel<bool> closed;
    guest->define("f", [&, peer = guest.get()](bool closes) {
      if (!closes) return 2;
      go_on.take();
      peer->close(2 * kLongEnough);
      closed.put(true);
      return 1;
    });
    const auto first = other.submit<int>("guest", "f", true);
    const auto second = other.submit<int>("guest", "f", false);
    while (guest->stats().functions.at("f").calls < 2) std::this_thread::sleep_for(1ms);
    go_on.put(true);
    closed.take();
    guest.reset();
    EXPECT_EQ(first.result() + second.result(), 3);
  }
}

TEST_F(Guest, ACoroutineOnTheLoopMayDrainItsPeer) {
  start_on_loop();
  Channel<Reply<>> replies;
  other.define("later", [&replies](Reply<> reply) { replies.put(std::move(reply)); });
  guest->define("f", [this]() -> Future<int> {
    co_await guest->submit("other", "later");
    guest->close(2 * kLongEnough);
    co_return 1;
  });
  const auto future = other.submit<int>("guest", "f");
  loop.take()();
  replies.take()();
  loop.take()();
  EXPECT_EQ(future.result(), 1);
}

TEST_F(Guest, ManyThreadsMayCloseItWhileOthersCall) {
  start(nullptr);
  other.define("f", [] {});
  Channel<bool> calling;
  std::vector<std::jthread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([this, &calling] {
      guest->call("other", "f");
      calling.put(true);
      EXPECT_THROW(
          for (;;) { guest->submit("other", "f").add_done_callback([](const auto&) {}); }, Error);
    });
    calling.take();
  }
  for (int i = 0; i < 3; ++i) threads.emplace_back([this] { guest->close(1ms); });
}

TEST(Tokens, AreTrimmedAndNeverBlank) {
  Peer server({.name = "server", .token = "0123456789abcdef\n"});
  server.define("f", [] { return 1; });
  Peer client({.token = " 0123456789abcdef"});
  client.connect(server.listen());
  EXPECT_EQ(client.call<int>("server", "f"), 1);
  EXPECT_THROW(Peer({.token = std::string(20, ' ')}), std::invalid_argument);
}

}  // namespace
}  // namespace oxcart::test
