// Callbacks and coroutines.

#include <coroutine>
#include <memory>
#include <string>
#include <thread>

#include "typed_peers.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Awaiting : public TwoPeers {
 protected:
  Awaiting() { define_later(); }

  Future<int> later() { return client.submit<int>("server", "later"); }
  Future<int> sum_of_two() {
    const int first = co_await later();
    co_return first + co_await later();
  }
};

TEST_F(Awaiting, ACallbackMayBlockOnItsPeer) {
  const auto results = std::make_shared<Channel<int>>();
  later().add_done_callback(
      [this, results, one = std::make_unique<int>(1)](const Future<int>& done) {
        sync();
        results->put(done.result() + *one);
      });
  replies.take()(2);
  EXPECT_EQ(results->take(), 3);
}

TEST_F(Awaiting, ACallbackOnAFutureThatIsDoneRunsAtOnce) {
  const auto future = client.submit<void>("server", "ping");
  future.wait();
  std::thread::id thread;
  future.add_done_callback([&thread](const auto&) { thread = std::this_thread::get_id(); });
  EXPECT_EQ(thread, std::this_thread::get_id());
}

TEST_F(Awaiting, ACallbackThatThrowsIsLoggedAndTheNextRuns) {
  Channel<std::string> lines;
  Peer peer({.log = [&lines](LogLevel, std::string_view line) { lines.put(std::string(line)); }});
  const auto future = peer.submit("nobody", "f");
  future.add_done_callback([](const auto&) { throw std::runtime_error("oops"); });
  future.add_done_callback([&lines](const auto&) { lines.put("next"); });
  future.cancel();
  EXPECT_EQ(lines.take(), "a callback threw: oops");
  EXPECT_EQ(lines.take(), "next");
}

TEST_F(Awaiting, ACoroutineGoesOnWithEachResult) {
  const Future<int> sum = sum_of_two();
  replies.take()(1);
  const Reply<int> second = replies.take();
  EXPECT_FALSE(sum.done());
  second(2);
  EXPECT_EQ(sum.result(), 3);
}

TEST_F(Awaiting, ExceptionsPassThroughCoroutinesAsTheyAre) {
  const auto outer = [this]() -> Future<void> {
    try {
      co_await sum_of_two();
    } catch (const Error& error) {
      throw std::domain_error(error.what());
    }
  };
  const Future<void> future = outer();
  replies.take().fail(std::runtime_error("no"));
  EXPECT_THAT([&] { future.result(); }, ThrowsMessage<std::domain_error>(testing::StrEq("no")));
}

TEST_F(Awaiting, ClosingResumesWhatWaits) {
  const Future<int> sum = sum_of_two();
  client.close();
  EXPECT_THAT(failure_of(sum).what(), HasSubstr("closed"));
}

TEST_F(Awaiting, CoroutineHandlersOverlapAndKeepTheirArgumentsAndCaptures) {
  client.define(
      "f", [this, suffix = std::string(100, '!')](const std::string& text) -> Future<std::string> {
        const int number = co_await later();
        co_return text + std::to_string(number) + suffix.substr(99);
      });
  const std::string text(100, 'a');
  const auto first = server.submit<std::string>("client", "f", text);
  const auto second = server.submit<std::string>("client", "f", "b");
  const Reply<int> for_first = replies.take();
  replies.take()(2);
  EXPECT_EQ(second.result(), "b2!");
  client.undefine("f");
  for_first(1);
  EXPECT_EQ(first.result(), text + "1!");
}

TEST_F(Awaiting, AHandlerMayReturnAnotherCall) {
  client.define("relay", [this] { return later(); });
  const auto relayed = server.submit<int>("client", "relay");
  replies.take()(4);
  EXPECT_EQ(relayed.result(), 4);
}

TEST_F(Awaiting, BlockingOnACoroutineWhereItWouldResumeIsAnError) {
  const auto outer = [this]() -> Future<int> {
    co_await later();
    co_return sum_of_two().result();
  };
  const Future<int> future = outer();
  replies.take()(1);
  EXPECT_THAT(failure_of(future).what(), HasSubstr("Use co_await"));
}

TEST_F(Awaiting, AHandlersCoroutinesEndBeforeTheirPeerIsGone) {
  auto peer = std::make_unique<Peer>(PeerOptions{.name = "peer"});
  peer->connect(server.listen());
  std::string events;
  const auto inner = [this, &events]() -> Future<void> {
    for (int attempt = 0; attempt < 2; ++attempt) {
      try {
        co_await later();  // A call of another peer's, which closing this one does not end.
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::kCancelled);
        events += "inner ";
      }
    }
  };
  peer->define("f", [&inner, &events]() -> Future<void> {
    const std::shared_ptr<void> local(nullptr, [&events](void*) { events += "outer"; });
    co_await inner();
    ADD_FAILURE();
  });
  const auto future = server.submit("peer", "f");
  const Reply<int> reply = replies.take();
  peer.reset();
  EXPECT_EQ(events, "inner inner outer");
  reply(1);
  sync();
  EXPECT_EQ(failure_of(future).kind(), ErrorKind::kPeerLost);
}

TEST_F(Awaiting, AnAwaitableOfTheHostsThrowsOnceThePeerIsGone) {
  struct Timer {
    struct Awaiter : std::suspend_always {
      void await_suspend(std::coroutine_handle<> waiter) const { waiters->put(waiter); }
      Channel<std::coroutine_handle<>>* waiters;
    };
    Awaiter operator co_await() { return {{}, &waiters}; }
    Channel<std::coroutine_handle<>> waiters;
  } timer;
  auto peer = std::make_unique<Peer>();
  int ticks = 0;
  peer->define("f", [&timer, &ticks]() -> Future<void> {
    for (;; ++ticks) co_await timer;
  });
  peer->submit(peer->name(), "f");
  timer.waiters.take().resume();
  peer.reset();
  timer.waiters.take().resume();
  EXPECT_EQ(ticks, 1);
}

}  // namespace
}  // namespace oxcart::test
