#include "oxcart/peer.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "../batching/fake_framework.h"
#include "../batching/trees.h"
#include "handlers.h"
#include "oxcart/batching/batch_policy.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

using rpc::ErrorKind;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

constexpr rpc::Duration kOnlyFull = rpc::Duration::max();

Tree echo(const Tree& tree) { return list({leaf(array_at(tree))}); }
Tree echoed(const Array& x) { return list({leaf(x)}); }

rpc::Error error_of(const TreeFuture& future) {
  try {
    future.result();
  } catch (const rpc::Error& error) {
    return error;
  }
  throw std::logic_error("the call succeeded");
}

FunctionOptions batched(std::int64_t max_size, JoinMode mode = JoinMode::kStack,
                        std::optional<rpc::Duration> max_wait = kOnlyFull) {
  FunctionOptions options;
  Batching& batching = options.batch.emplace();
  batching.max_size = max_size;
  batching.max_wait = max_wait;
  batching.mode = mode;
  options.signature.parameters = {{.name = "x"}};
  return options;
}

// Hands invocations to the test, which answers them when it likes.
class Inbox : public std::enable_shared_from_this<Inbox> {
 public:
  Handler handler() {
    return [self = shared_from_this()](std::unique_ptr<Invocation> invocation,
                                       StartLock /*start_lock*/) {
      const std::scoped_lock lock(self->mutex_);
      self->waiting_.push_back(std::move(invocation));
      self->arrived_.notify_one();
    };
  }

  std::unique_ptr<Invocation> next() {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, kLongEnough, [this] { return !waiting_.empty(); })) {
      throw std::logic_error("no invocation came");
    }
    std::unique_ptr<Invocation> invocation = std::move(waiting_.front());
    waiting_.pop_front();
    return invocation;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::unique_ptr<Invocation>> waiting_;
};

// The parameter says whether the link moves to shared memory.
class PeerTest : public testing::TestWithParam<bool> {
 public:
  PeerTest() {
    Untyped::define(server, {{"ping", make_handler([](const Tree&) { return number(0); }), {}}});
    client.connect(server.listen());
  }

  static PeerOptions named(std::string name) {
    PeerOptions options;
    options.name = std::move(name);
    options.shared_memory = GetParam();
    options.timeout = kLongEnough;
    return options;
  }

  void define(Handler handler, FunctionOptions options = {}, std::size_t workers = 1) {
    Untyped::define(server, {{"f", std::move(handler), std::move(options)}}, workers);
  }
  TreeFuture submit(const Tree& argument) {
    return Untyped::submit(client, "server", "f", arguments({argument}));
  }
  TreeFuture submit(const Array& x) { return submit(leaf(x)); }
  // Returns once the server has received all that the client sent before.
  void sync() { Untyped::call(client, "server", "ping", arguments({})); }
  FunctionStats stats() const { return server.stats().functions.at("f"); }

  std::shared_ptr<Inbox> inbox = std::make_shared<Inbox>();
  Peer server{named("server")};
  Peer client{named("client")};
};

INSTANTIATE_TEST_SUITE_P(Links, PeerTest, testing::Bool(),
                         [](const auto& link) { return link.param ? "shm" : "tcp"; });

TEST_P(PeerTest, ACallCapturesItsArgumentsAndRunsWithoutGradients) {
  const FakeFramework::Installed framework;
  define(make_handler([](const Tree& tree) {
    EXPECT_FALSE(FakeFramework::gradients);
    return echo(tree);
  }));
  for (const std::int64_t size : {0, 3, 1 << 20}) {
    Array x = counting_array({size});
    EXPECT_TRUE(same(Untyped::call(client, "server", "f", arguments({leaf(x)})), echoed(x)));
    const TreeFuture future = submit(x);
    std::ranges::fill(x.elements<std::int64_t>(), 0);
    EXPECT_TRUE(same(future.result(), echoed(counting_array({size}))));
    EXPECT_TRUE(same(future.result(), echoed(counting_array({size}))));
  }
  EXPECT_EQ(stats().calls, 6U);
  EXPECT_EQ(stats().run_time.count, 6U);
}

TEST_P(PeerTest, CallsStartInOrderOnSeveralWorkers) {
  define(inbox->handler(), {}, 4);
  for (std::int64_t i = 0; i < 200; ++i) submit(number(i));
  for (std::int64_t i = 0; i < 200; ++i) {
    ASSERT_TRUE(same(inbox->next()->take_arguments(), arguments({number(i)})));
  }
}

TEST_P(PeerTest, EveryWayThatAHandlerFailsReachesItsCaller) {
  define([](std::unique_ptr<Invocation> call, StartLock start_lock) {
    switch (std::get<std::int64_t>(std::get<Value>(call->take_arguments().leaves[0]))) {
      case 0:
        return call->fail(rpc::Error::remote("KeyError", "no key", "line 1"));
      case 1:
        return call->reply(Tree{});
      case 2:
        return make_handler(echo)(std::move(call),
                                  std::move(start_lock));  // Takes the arguments again.
      case 3:
        throw 3;  // NOLINT(bugprone-std-exception-baseclass)
      default:
        return;
    }
  });
  EXPECT_EQ(error_of(submit(number(0))).traceback(), "line 1");
  EXPECT_THAT(error_of(submit(number(1))).what(), HasSubstr("0 leaves"));
  EXPECT_EQ(error_of(submit(number(2))).type_name(), "std::bad_optional_access");
  EXPECT_THAT(error_of(submit(number(3))).what(), HasSubstr("without an answer"));
  EXPECT_THAT(error_of(submit(number(4))).what(), HasSubstr("without an answer"));
  EXPECT_EQ(error_of(Untyped::submit(client, "server", "f", number(0))).kind(), ErrorKind::kEncode);
  EXPECT_EQ(stats().errors, 6U);
  EXPECT_THAT(error_of(Untyped::submit(client, "server", "pong", arguments({}))).what(),
              HasSubstr("the nearest are 'ping', 'f'"));
}

TEST_P(PeerTest, BadDefinitionsDefineNothing) {
  const Handler handler = make_handler(echo);
  EXPECT_THROW(Untyped::define(server, {{"f", handler, {}}, {"ping", handler, {}}}),
               std::invalid_argument);
  EXPECT_THROW(define(nullptr), std::invalid_argument);
  EXPECT_THROW(define(handler, {}, 0), std::invalid_argument);
  EXPECT_THROW(define(handler, batched(0)), std::invalid_argument);
  EXPECT_THROW(define(handler, batched(1, JoinMode::kCat, -kLongEnough)), std::invalid_argument);
  EXPECT_THROW(server.collect("f", nullptr, JoinMode::kCat), std::invalid_argument);
  EXPECT_FALSE(server.stats().functions.contains("f"));
}

TEST_P(PeerTest, AHandlerMayCallItsOwnPeerButNotItsOnlyWorker) {
  define(make_handler([this](const Tree& tree) {
    return Untyped::call(server, "server", std::get<std::string>(std::get<Value>(tree.leaves[0])),
                         tree);
  }));
  EXPECT_TRUE(same(submit(text("ping")).result(), number(0)));
  EXPECT_THAT(error_of(submit(text("f"))).what(), HasSubstr("deadlock"));
}

TEST_P(PeerTest, ABatchBindsNamesAddsFillersAndKeepsOddCallsApart) {
  FunctionOptions options = batched(2);
  options.batch->sizes = {3};
  options.signature.parameters.push_back({.name = "k", .fallback = std::int64_t{5}});
  define(inbox->handler(), options);
  const TreeFuture first = submit(counting_array({}, 0));
  const TreeFuture odd = submit(counting_array({2}));
  const TreeFuture second = Untyped::submit(
      client, "server", "f", arguments({}, {{"k", number(5)}, {"x", leaf(counting_array({}, 1))}}));

  const auto batch = inbox->next();
  EXPECT_THAT(batch->context().callers, ElementsAre("client", "client"));
  EXPECT_TRUE(
      same(batch->take_arguments(),
           arguments({}, {{"x", leaf(Array::of<std::int64_t>({0, 1, 1}))}, {"k", number(5)}})));
  batch->reply(list({leaf(counting_array({3}, 7)), each({text("a"), text("b")})}));
  EXPECT_TRUE(same(first.result(), list({leaf(counting_array({}, 7)), text("a")})));
  EXPECT_TRUE(same(second.result(), list({leaf(counting_array({}, 8)), text("b")})));
  EXPECT_FALSE(odd.done());
  EXPECT_THAT(stats().batch_sizes, ElementsAre(Pair(2, 1)));
  EXPECT_EQ(stats().closed_by[static_cast<int>(CloseReason::kFull)], 1U);
  EXPECT_EQ(stats().queued, 1U);
}

TEST_P(PeerTest, ACallThatCannotBeBatchedFailsAlone) {
  define(make_handler(echo), batched(4, JoinMode::kCat, std::chrono::milliseconds(1)));
  const Tree x = leaf(counting_array({1}));
  EXPECT_THAT(error_of(Untyped::submit(client, "server", "f", arguments({x}, {{"x", x}}))).what(),
              HasSubstr("multiple values for argument 'x'"));
  EXPECT_EQ(error_of(submit(counting_array({}))).kind(), ErrorKind::kBatch);
  EXPECT_EQ(error_of(submit(counting_array({std::int64_t{1} << 39, 0}))).kind(), ErrorKind::kBatch);
  EXPECT_TRUE(same(submit(x).result(), list({x})));
  EXPECT_EQ(stats().closed_by[static_cast<int>(CloseReason::kMaxWait)], 1U);
}

TEST_P(PeerTest, RowsFromManyThreadsComeBackWhole) {
  define(make_handler(echo), batched(7, JoinMode::kCat, std::nullopt), 3);
  std::vector<std::jthread> callers(4);
  for (unsigned seed = 0; seed < callers.size(); ++seed) {
    callers[seed] = std::jthread([this, seed] {
      std::mt19937 random(seed);
      for (int i = 0; i < 100; ++i) {
        const Array x = random_array(random, {between(random, 0, 20), i % 2 == 0 ? 2 : 300},
                                     ElementType::kInt64);
        EXPECT_TRUE(same(Untyped::call(client, "server", "f", arguments({leaf(x)})), echoed(x)));
      }
    });
  }
  callers.clear();
  EXPECT_EQ(stats().batch_sizes.rbegin()->first, 7);
}

TEST_P(PeerTest, ASplitCallIsJoinedInOrderWhicheverPartEndsFirst) {
  define(inbox->handler(), batched(2, JoinMode::kCat));
  const TreeFuture future = submit(counting_array({4}));
  const auto head = inbox->next();
  const auto tail = inbox->next();
  Array reused = counting_array({2}, 2);
  tail->reply(echoed(reused));
  for (std::int64_t& element : reused.elements<std::int64_t>()) element -= 2;
  head->reply(echoed(reused));
  EXPECT_TRUE(same(future.result(), echoed(counting_array({4}))));
}

TEST_P(PeerTest, ASplitCallFailsAsSoonAsOnePartIsDropped) {
  define(inbox->handler(), batched(2, JoinMode::kCat));
  const TreeFuture future = submit(counting_array({3}));
  inbox->next();
  EXPECT_THAT(error_of(future).what(), HasSubstr("without an answer"));
  EXPECT_TRUE(error_of(future).may_have_run());
}

TEST_P(PeerTest, ACancelledCallTakesNoRow) {
  define(make_handler(echo), batched(2));
  const TreeFuture cancelled = submit(counting_array({}, 0));
  sync();
  EXPECT_TRUE(cancelled.cancel());
  const TreeFuture first = submit(counting_array({}, 1));
  const TreeFuture second = submit(counting_array({}, 2));
  EXPECT_TRUE(same(second.result(), echoed(counting_array({}, 2))));
  EXPECT_TRUE(same(first.result(), echoed(counting_array({}, 1))));
}

TEST_P(PeerTest, ErrorsAreIsolatedEvenAfterUndefine) {
  FunctionOptions options = batched(8);
  options.batch->isolate_errors = true;
  define(make_handler([](const Tree& tree) {
           if (std::ranges::count(array_at(tree).elements<std::int64_t>(), 3) > 0) {
             throw std::runtime_error("three");
           }
           return echo(tree);
         }),
         options, 3);
  std::vector<TreeFuture> futures;
  futures.reserve(7);
  for (std::int64_t i = 0; i < 7; ++i) futures.push_back(submit(counting_array({}, i)));
  sync();
  server.undefine("f");
  for (const int i : {0, 1, 2, 4, 5, 6}) {
    EXPECT_TRUE(same(futures[i].result(), echoed(counting_array({}, i))));
  }
  EXPECT_STREQ(error_of(futures[3]).what(), "three");
  EXPECT_EQ(error_of(submit(number(0))).kind(), ErrorKind::kNoSuchFunction);
}

TEST_P(PeerTest, CollectMakesCallersWaitForRoom) {
  BatcherOptions options;
  options.size = 2;
  options.capacity = 1;
  const auto batcher = std::make_shared<Batcher>(options);
  server.collect("f", batcher, JoinMode::kCat);
  submit(counting_array({3})).result();
  const TreeFuture waiting = submit(counting_array({1}, 3));
  sync();
  EXPECT_FALSE(waiting.done());
  EXPECT_TRUE(same(batcher->get().value(), leaf(counting_array({2}))));
  EXPECT_TRUE(same(waiting.result(), leaf(Value())));
  EXPECT_TRUE(same(batcher->get().value(), leaf(counting_array({2}, 2))));
  batcher->close();
  EXPECT_EQ(error_of(submit(counting_array({1}))).kind(), ErrorKind::kBatch);
}

TEST_P(PeerTest, ADrainRunsAPartialBatch) {
  define(make_handler(echo), batched(8));
  const TreeFuture future = submit(counting_array({2}));
  sync();
  server.close(kLongEnough);
  EXPECT_TRUE(same(future.result(), echoed(counting_array({2}))));
  EXPECT_EQ(stats().closed_by[static_cast<int>(CloseReason::kDrain)], 1U);
  EXPECT_THROW(define(make_handler(echo)), rpc::Error);
}

TEST_P(PeerTest, CloseFailsCallsAndWaitsForNoStuckHandler) {
  std::promise<void> release;
  define(
      [arrive = inbox->handler(), released = release.get_future().share()](
          std::unique_ptr<Invocation> call, StartLock /*held*/) {
        arrive(std::move(call), {});
        released.wait();
      },
      {}, 2);
  const TreeFuture running = submit(number(0));
  const TreeFuture queued = submit(number(1));
  const auto invocation = inbox->next();
  sync();
  server.close();
  EXPECT_EQ(error_of(running).kind(), ErrorKind::kPeerLost);
  EXPECT_TRUE(error_of(running).may_have_run());
  EXPECT_EQ(error_of(queued).kind(), ErrorKind::kPeerLost);
  EXPECT_FALSE(error_of(queued).may_have_run());
  EXPECT_FALSE(invocation->wanted());
  EXPECT_EQ(stats().queued, 0U);
  EXPECT_EQ(stats().errors, 1U);
  invocation->reply(number(0));
  release.set_value();
}

}  // namespace
}  // namespace oxcart::test
