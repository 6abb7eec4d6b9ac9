// Many threads use sessions and streams while calls are cancelled, functions are undefined and
// peers close. Most of its worth is under the sanitizers.

#include <array>
#include <deque>
#include <random>

#include "fixture.h"

namespace oxcart::test {
namespace {

constexpr std::array kStressed{"arrays", "objects", "generator", "steps"};

// What the server and its clients have seen.
struct Ledger {
  std::atomic<int> alive = 0;
  std::atomic<int> opened = 0;
  std::atomic<int> perhaps_opened = 0;
  std::atomic<int> sessions_closed = 0;
  std::atomic<int> rows_started = 0;
  std::atomic<int> rows_closed = 0;
  std::atomic<int> finished = 0;  // Sessions and streams that met no error.
};

void define_stressed(Peer& server, std::string_view name, Ledger& ledger) {
  const OnClose count_session = [&ledger](const Ints&, EndReason) { ++ledger.sessions_closed; };
  if (name == "arrays") {
    server.define("arrays", append_digits,
                  {.batch = Batching{3},
                   .workers = 2,
                   .state = State{.initial = 0, .max_sessions = 3, .on_close = count_session}});
  } else if (name == "objects") {
    const auto make = [&ledger] { return std::make_shared<Counted>(ledger.alive); };
    const auto append = [](const CountedPtr& state, int digit) {
      return std::pair(state, state->value = append_digit(state->value, digit).first);
    };
    server.define(
        "objects", append,
        {.workers = 2,
         .state = State{
             .initial = make, .idle = std::chrono::milliseconds(2), .on_close = count_session}});
  } else if (name == "generator") {
    const auto count = [&ledger](std::int64_t limit) -> Generator<std::int64_t> {
      Counted local(ledger.alive);
      while (local.value < limit) co_yield ++local.value;
    };
    server.define("generator", count, {.workers = 2});
  } else {
    const auto start = [&ledger](const Array& limit) {
      ledger.rows_started += static_cast<int>(limit.sizes[0]);
      return start_counters(limit);
    };
    server.define(
        "steps",
        Steps{start, step_counters, [&ledger](const Ints&, EndReason) { ++ledger.rows_closed; }},
        {.batch = Batching{3}});
  }
}

Session open_counted(Peer& client, const char* function, Ledger& ledger) {
  try {
    Session session = client.open("server", function);
    ++ledger.opened;
    return session;
  } catch (const Error& error) {
    if (error.may_have_run()) ++ledger.perhaps_opened;
    throw;
  }
}

// Each result must equal a replay of the calls before it, the cancelled ones that were sent too.
void replay_session(const Session& session, std::mt19937& random) {
  for (int episode = 0; episode < 2; ++episode) {
    session.reset();
    std::vector<std::pair<Future<std::int64_t>, int>> calls;
    for (auto count = 1 + random() % 5; count > 0; --count) {
      const int digit = static_cast<int>(1 + random() % 9);
      calls.emplace_back(session.submit<std::int64_t>(digit), digit);
    }
    if (random() % 3 == 0) calls[random() % calls.size()].first.cancel();
    if (episode == 1 && random() % 2 == 0) session.close();
    std::int64_t state = 0;
    for (const auto& [future, digit] : calls) {
      const std::int64_t next = append_digit(state, digit).first;
      try {
        EXPECT_EQ(future.result(), next);
        state = next;
      } catch (const Error& error) {
        EXPECT_NE(error.kind(), ErrorKind::kTimeout);
        if (error.may_have_run()) state = next;
      }
    }
  }
}

void replay_stream(Peer& client, const char* function, std::mt19937& random) {
  const bool is_endless = random() % 2 == 0;
  const std::size_t count = random() % 12 + (is_endless ? 0 : 1);
  const auto stream = client.stream<std::int64_t>(
      "server", function, is_endless ? kEndless : static_cast<std::int64_t>(count));
  for (const std::int64_t expected : ints_from(1, count)) ASSERT_EQ(stream.next(), expected);
  if (!is_endless) {
    EXPECT_FALSE(stream.next());
  }
}

void keep_calling(const std::stop_token& stop, Peer& client, unsigned seed, Ledger& ledger) {
  std::mt19937 random(seed);
  while (!stop.stop_requested()) {
    const std::size_t choice = random() % kStressed.size();
    try {
      if (choice < 2) {
        replay_session(open_counted(client, kStressed.at(choice), ledger), random);
      } else {
        replay_stream(client, kStressed.at(choice), random);
      }
      ++ledger.finished;
    } catch (const Error& error) {
      using enum ErrorKind;
      // The last two are for a client whose own peer has closed.
      EXPECT_THAT(error.kind(), testing::AnyOf(kSessionLost, kNoSuchFunction, kOverloaded,
                                               kPeerLost, kCancelled, kOther))
          << error.what();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void disrupt(unsigned seed, Ledger& ledger) {
  std::mt19937 random(seed);
  Peer server({.name = "server", .spin = false});
  for (const char* name : kStressed) define_stressed(server, name, ledger);
  const std::string address = server.listen();
  std::deque<Peer> clients;
  for (int i = 0; i < 3; ++i) {
    clients.emplace_back(PeerOptions{.timeout = kLongEnough, .shared_memory = i > 0, .spin = false})
        .connect(address);
  }
  std::vector<std::jthread> threads;
  threads.reserve(2 * clients.size());
  for (std::size_t i = 0; i < 2 * clients.size(); ++i) {
    threads.emplace_back(keep_calling, std::ref(clients[i / 2]), random(), std::ref(ledger));
  }
  for (int round = 0; round < 10; ++round) {
    const int goal = ledger.finished + 12;
    EXPECT_TRUE(eventually([&] { return ledger.finished >= goal; }));
    const char* const name = kStressed.at(random() % kStressed.size());
    server.undefine(name);
    define_stressed(server, name, ledger);
    if (round == 6) clients[random() % clients.size()].close();
  }
  server.close(std::chrono::milliseconds(seed % 2 == 0 ? 0 : 5));
  for (Peer& client : clients) client.close();
}

TEST(StateUnderStress, ResultsEqualAReplayAndEverythingEndsOnce) {
  for (unsigned seed = 0; seed < 6 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Ledger ledger;
    disrupt(seed, ledger);
    EXPECT_EQ(ledger.alive, 0);
    EXPECT_EQ(ledger.rows_closed, ledger.rows_started);
    EXPECT_GE(ledger.sessions_closed, ledger.opened);
    EXPECT_LE(ledger.sessions_closed, ledger.opened + ledger.perhaps_opened);
  }
}

}  // namespace
}  // namespace oxcart::test
