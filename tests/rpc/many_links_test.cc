// A node with many links: those that are idle cost it nothing, and several threads can read.

#include <deque>
#include <latch>
#include <map>
#include <set>

#include "link/poller.h"
#include "link/reader_pool.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kManyLinks = Poller::kFewSources + 4;

class CountingSource final : public Poller::Source {
 public:
  int fd() const override { return input.fd(); }
  bool is_socket() const override { return false; }
  void on_readable() override { input.clear(); }
  bool has_work() const override { return true; }
  bool pump(TimePoint /*lately*/) override {
    ++pumps;
    return !has_ended;
  }
  bool arm() override { return true; }
  bool try_idle() override { return !has_unsent; }
  void on_activated() override {}

  EventFd input;
  int pumps = 0;
  bool has_unsent = false;
  bool has_ended = false;
};

class IdleSources : public testing::Test {
 protected:
  void add(std::size_t count) {
    while (sources.size() < count) {
      poller.add(sources.emplace_back(std::make_shared<CountingSource>()), [] {});
    }
    poller.on_io_thread_ready();
  }

  /// Makes a pass as the I/O thread, or under the lease, and returns the sources that it pumped.
  std::set<std::size_t> visited(bool is_leased = false) {
    for (const auto& source : sources) source->pumps = 0;
    is_leased ? poller.poll() : poller.on_io_thread_ready();
    std::set<std::size_t> indices;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      EXPECT_LE(sources[i]->pumps, 1);
      if (sources[i]->pumps > 0) indices.insert(i);
    }
    return indices;
  }

  Poller poller{true, 1};
  std::vector<std::shared_ptr<CountingSource>> sources;
};

TEST_F(IdleSources, AreVisitedWhileThereAreFew) {
  add(Poller::kFewSources);
  EXPECT_EQ(visited().size(), Poller::kFewSources);
}

TEST_F(IdleSources, AreVisitedOnlyForInputOrOutput) {
  add(kManyLinks);
  EXPECT_EQ(visited(), std::set<std::size_t>());
  sources[2]->input.set();
  poller.activate(*sources[2]);
  sources[3]->input.set();
  sources[5]->has_unsent = true;
  poller.activate(*sources[5]);
  EXPECT_EQ(visited(), (std::set<std::size_t>{2, 3, 5}));
  EXPECT_EQ(visited(), std::set<std::size_t>{5});
}

TEST_F(IdleSources, ComeAndGoUnderTheLease) {
  add(kManyLinks);
  sources[4]->input.set();
  EXPECT_TRUE(eventually([&] { return visited(true) == std::set<std::size_t>{4}; }));
  EXPECT_TRUE(eventually([&] { return visited(true).empty(); }));
}

TEST_F(IdleSources, AreLetGoOnceTheyEndOrAreCleared) {
  add(kManyLinks);
  sources[0]->has_ended = true;
  sources[0]->input.set();
  EXPECT_EQ(visited(), std::set<std::size_t>{0});
  EXPECT_EQ(sources[0].use_count(), 1);
  poller.activate(*sources[0]);
  poller.activate(*sources[1]);
  poller.clear();
  poller.activate(*sources[2]);
  EXPECT_EQ(visited(), std::set<std::size_t>());
}

TEST(ReaderPools, ReadEachLinkOnce) {
  for (const std::size_t readers : {0, 1, 4}) {
    ReaderPool pool(readers);
    for (std::size_t count = 0; count < 100; ++count) {
      std::vector<int> reads(count);
      pool.for_each(count, [&reads](std::size_t index) { ++reads[index]; });
      EXPECT_EQ(reads, std::vector(count, 1));
    }
  }
}

class ManyLinks : public OverEachTransport {
 protected:
  /// There are no heartbeats, which would make up for a lost wake-up.
  static NodeOptions without_heartbeats(std::string name, std::size_t readers) {
    NodeOptions node = options(std::move(name), {.dead_after = std::chrono::hours(1000)});
    node.readers = readers;
    return node;
  }

  void link_others() {
    const std::string address = hub.listen(any_address());
    while (others.size() < kManyLinks) {
      others.emplace_back(without_heartbeats(std::to_string(others.size()), 1)).connect(address);
    }
    for (TestNode& other : others) ASSERT_EQ(other.ask("hub", "linked"), "linked");
  }

  /// After two passes at the hub, the other links are idle.
  void let_links_idle() {
    for (int i = 0; i < 4; ++i) ASSERT_EQ(others.front().ask("hub", "pass"), "pass");
  }

  TestNode hub{without_heartbeats("hub", 4)};
  std::deque<TestNode> others;
};
INSTANTIATE_FOR(ManyLinks, "tcp", "shm", "tcp_token");

TEST_P(ManyLinks, AnIdleOneCarriesMoreThanItsBuffersHold) {
  link_others();
  const std::string body = noise(4 << 20);
  let_links_idle();
  EXPECT_TRUE(others[1].ask("hub", body) == body);
  let_links_idle();
  const Future unattended = hub.submit("2", "echo", text(body), kLongTimeout);
  ASSERT_TRUE(eventually([&] { return unattended.done(); }));
  EXPECT_TRUE(unattended.reply().body == body);
}

TEST_P(ManyLinks, TheEndOfAnIdleOneIsNoticed) {
  link_others();
  const Future held = hub.submit(others.back().name(), "hold", {}, kLongTimeout);
  const auto request = others.back().inbox->take();
  let_links_idle();
  others.back().stop();
  EXPECT_EQ(failure_of(held).kind(), ErrorKind::kPeerLost);
}

// The pauses pass the duty among spinners, a sleeper and the I/O thread, as links turn idle.
TEST_P(ManyLinks, NoWakeUpIsLost) {
  link_others();
  const auto call_in_bursts = [&](unsigned seed, bool is_from_hub) {
    std::minstd_rand random(seed);
    for (int round = 0; round < 100; ++round) {
      TestNode& other = others[random() % others.size()];
      TestNode& caller = is_from_hub ? hub : other;
      const std::string& to = is_from_hub ? other.name() : hub.name();
      std::vector<Future> burst;
      for (auto left = 1 + random() % 4; left > 0; --left) {
        burst.push_back(caller.submit(to, "echo", text("x"), kLongTimeout));
      }
      const bool waits_without_reading = random() % 2 == 0;
      ASSERT_TRUE(!waits_without_reading || eventually([&] { return burst.back().done(); }));
      for (const Future& call : burst) ASSERT_EQ(reply_to(call).body, "x");
      if (random() % 4 == 0) std::this_thread::sleep_for(random() % 2500 * 1us);
    }
  };
  std::vector<std::jthread> threads;
  for (unsigned seed = 1; seed <= 4; ++seed) threads.emplace_back(call_in_bursts, seed, seed > 2);
}

TEST_P(ManyLinks, SeveralAreReadAtOnceAndEachInOrder) {
  constexpr int kReaders = 4;
  constexpr int kCalls = 200;
  std::latch is_held(1);
  std::latch has_submitted(1);
  std::atomic<int> inside{0};
  std::atomic<bool> have_met{false};
  std::map<std::string, int> next;  // By caller. The sanitizer checks that one thread has each.
  for (int i = 1; i <= kReaders; ++i) next[std::to_string(i)] = 0;
  hub.inbox->on_echo = [&](Request& request) {
    const std::string_view body = request.message().body;
    if (body == "hold the pass") {
      is_held.count_down();
      has_submitted.wait();
    }
    if (!body.starts_with('#')) return;
    EXPECT_EQ(body, "#" + std::to_string(next.at(request.caller())++));
    if (++inside > 1) have_met = true;
    if (!have_met) std::this_thread::sleep_for(10ms);  // So that another reader can come.
    --inside;
  };
  link_others();
  let_links_idle();

  std::vector calls{others[0].submit("hub", "echo", text("hold the pass"), kLongTimeout)};
  is_held.wait();
  for (int call = 0; call < kCalls; ++call) {
    for (int i = 1; i <= kReaders; ++i) {
      calls.push_back(
          others[i].submit("hub", "echo", text("#" + std::to_string(call)), kLongTimeout));
    }
  }
  has_submitted.count_down();
  for (const Future& call : calls) EXPECT_FALSE(reply_to(call).body.empty());
  hub.stop();
  EXPECT_TRUE(have_met);
  for (const auto& [caller, count] : next) EXPECT_EQ(count, kCalls) << caller;
}

}  // namespace
}  // namespace oxcart::rpc
