// Generators, and the streams that read them.

#include <algorithm>
#include <ranges>

#include "../../batching/fake_framework.h"
#include "fixture.h"

namespace oxcart::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

static_assert(std::ranges::input_range<Stream<int>>);

class Streams : FakeFramework::Installed, public WitnessedPeers {
 protected:
  void define_counted() {
    server.define("f", [this](std::int64_t limit) -> Generator<std::int64_t> {
      Counted local(alive);
      while (local.value < limit) co_yield ++local.value;
    });
  }
};

TEST_F(Streams, ItemsComeOnceEachAndInOrder) {
  server.define("f", count_to, {.names = {"limit"}, .workers = 3});
  Ints items;
  for (const int item : client.remote("serv*").stream<int>("f", keyword("limit", 500))) {
    items.push_back(item);
  }
  EXPECT_EQ(items, ints_from(1, 500));
  EXPECT_EQ(stats().items, 500U);
  const auto empty = stream(0);
  EXPECT_FALSE(empty.next());
  EXPECT_FALSE(empty.next());
  EXPECT_TRUE(eventually([this] { return stats().streams == 0; }));
}

TEST_F(Streams, AGeneratorKeepsItsArgumentsAndCapturesAfterItIsUndefined) {
  server.define("f",
                [suffix = std::string(100, '!')](
                    const Context& context, const std::string& text) -> Generator<std::string> {
                  const auto item = [&] { return context.callers[0] + text + suffix; };
                  for (int i = 0; i < 300; ++i) co_yield item();
                });
  const std::string text(100, 'a');
  const auto running = client.stream<std::string>("server", "f", text);
  running.next();
  server.undefine("f");
  EXPECT_EQ(std::ranges::count(running, "client" + text + std::string(100, '!')), 299);
}

TEST_F(Streams, AnItemIsCapturedWhenItIsYielded) {
  server.define("f", [](std::int64_t width) -> Generator<Array> {
    Array reused = Array::zeros<std::int64_t>({width});
    for (int i = 1; i <= 5; ++i) {
      std::ranges::fill(reused.elements<std::int64_t>(), i);
      co_yield reused;
    }
  });
  for (const std::int64_t width : {2, 1 << 17}) {
    Ints lasts;
    for (const Array& item : client.stream<Array>("server", "f", width)) {
      lasts.push_back(item.elements<std::int64_t>().back());
    }
    EXPECT_EQ(lasts, ints_from(1, 5));
  }
}

TEST_F(Streams, AnErrorComesOnceAfterTheItems) {
  server.define("f", [](int item) -> Generator<int> {
    co_yield item;
    throw std::out_of_range("too far");
  });
  const auto failing = stream(7);
  EXPECT_EQ(failing.next(), 7);
  EXPECT_EQ(failure_in([&] { failing.next(); }).type_name(), "std::out_of_range");
  EXPECT_FALSE(failing.next());
  EXPECT_EQ(failure_in([&] { client.stream("server", "f", "x").next(); }).type_name(), "TypeError");
  EXPECT_THROW(client.stream<std::string>("server", "f", 1).next(), EncodeError);
}

TEST_F(Streams, AGeneratorIsDestroyedWhenItsReaderClosesDropsItOrIsLost) {
  define_counted();
  const auto closed = stream(kEndless);
  auto dropped = std::optional(stream(kEndless));
  const auto lost = stream(kEndless);
  for (const auto& each : {closed, *dropped, lost}) EXPECT_EQ(each.next(), 1);
  EXPECT_EQ(alive, 3);
  closed.close();
  EXPECT_THAT(read_items(closed), IsEmpty());
  EXPECT_TRUE(eventually([this] { return alive == 2; }));
  dropped.reset();
  EXPECT_TRUE(eventually([this] { return alive == 1; }));
  client.close();
  EXPECT_TRUE(eventually([this] { return alive == 0 && stats().streams == 0; }));
}

TEST_F(Streams, ClosingTheServerFailsAStreamAndDestroysItsGenerator) {
  define_counted();
  const auto running = stream(kEndless);
  running.next();
  server.close();
  const Error error = failure_in([&] { read_items(running); });
  EXPECT_EQ(error.kind(), ErrorKind::kPeerLost);
  EXPECT_TRUE(error.may_have_run());
  EXPECT_TRUE(eventually([this] { return alive == 0; }));
}

TEST_F(Streams, OneMayOutliveItsPeer) {
  define_counted();
  auto leaver = std::make_unique<Peer>();
  leaver->connect(server.listen());
  const auto orphan = leaver->stream<std::int64_t>("server", "f", kEndless);
  orphan.next();
  leaver = nullptr;
  EXPECT_THROW(read_items(orphan), Error);
}

TEST_F(Streams, AReaderThatLagsPausesItsOwnGeneratorAlone) {
  define_counted();
  const auto lagging = stream(400);
  EXPECT_EQ(read_items(stream(1000)), ints_from(1, 1000));
  EXPECT_THAT(stats().items - 1000, testing::AllOf(testing::Ge(2U), testing::Le(128U)));
  EXPECT_EQ(read_items(lagging), ints_from(1, 400));
}

TEST_F(Streams, GeneratorsTakeTurnsAndEachKeepsItsOwnModes) {
  server.define("f", [this](int id) -> Generator<int> {
    EXPECT_FALSE(FakeFramework::gradients);
    FakeFramework::gradients = id == 1;
    for (int i = 0; i < 3; ++i) {
      pause({id});
      co_yield id;
      EXPECT_EQ(FakeFramework::gradients, id == 1);
    }
  });
  const std::vector both{stream(1), stream(2)};
  sync();
  Ints turns;
  for (int i = 0; i < 6; ++i) {
    turns.push_back(paused.take().at(0));
    resume();
  }
  EXPECT_THAT(turns, ElementsAre(1, 2, 1, 2, 1, 2));
  for (const auto& each : both) EXPECT_EQ(read_items(each).size(), 3U);
}

TEST_F(Streams, ATimeoutCancelsTheCall) {
  server.define("f", [this]() -> Generator<int> {
    const Counted local(alive);
    pause();
    for (;;) co_yield 0;
  });
  const auto stuck = client.remote("server", {.timeout = 1ms}).stream("f");
  paused.take();
  EXPECT_EQ(failure_in([&] { stuck.next(); }).kind(), ErrorKind::kTimeout);
  resume();
  EXPECT_TRUE(eventually([this] { return alive == 0; }));
}

TEST_F(Streams, TheWrongVerbOrOptionIsRefused) {
  EXPECT_THROW(server.define("f", count_to, {.batch = Batching{2}}), std::invalid_argument);
  EXPECT_THROW(server.define("f", count_to, {.state = State{0}}), std::invalid_argument);
  server.define("f", count_to);
  EXPECT_THAT(failure_of(client.submit("server", "f", 1)).what(), HasSubstr("stream()"));
  EXPECT_THAT(failure_in([&] { client.stream("server", "ping").next(); }).what(),
              HasSubstr("call()"));
}

}  // namespace
}  // namespace oxcart::test
