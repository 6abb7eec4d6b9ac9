// State that a function keeps for each of its sessions.

#include <future>
#include <set>

#include "../../batching/trees.h"
#include "fixture.h"

namespace oxcart::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Sessions : public WitnessedPeers {
 protected:
  State recorded_state() { return {.initial = 0, .on_close = record_ending()}; }

  void define_pausing(State state) {
    server.define("f",
                  [this](std::int64_t so_far, int digit) {
                    if (digit == 9) pause();
                    return append_digit(so_far, digit);
                  },
                  {.state = std::move(state)});
  }
};

TEST_F(Sessions, EachHasItsOwnStateWhichStartsAnewAtAReset) {
  server.define("f", append_digit, {.names = {"digit"}, .state = State{7}});
  const Session first = open();
  const Session second = client.remote("serv*").open("f");
  EXPECT_EQ(second.peer(), "server");
  EXPECT_EQ(second.rows(), 1);
  EXPECT_EQ(first.call<int>(1), 71);
  EXPECT_EQ(second.call<int>(keyword("digit", 2)), 72);
  EXPECT_EQ(first.submit<int>(3).result(), 713);
  first.reset();
  EXPECT_EQ(first.call<int>(4), 74);
  EXPECT_EQ(second.call<int>(5), 725);
  EXPECT_EQ(stats().sessions, 2U);
  EXPECT_STREQ(failure_of(first.submit(1, 2)).what(), "f() takes 1 arguments but 2 were given");
}

TEST_F(Sessions, CallsAndResetsKeepTheirOrderOnSeveralWorkersAndNeverShareABatch) {
  server.define("f",
                [](const Context& context, const Array& state, const Array& digits) {
                  EXPECT_EQ(std::set(context.slots.begin(), context.slots.end()).size(),
                            context.callers.size());
                  return append_digits(state, digits);
                },
                {.batch = Batching{4}, .workers = 3, .state = State{0}});
  const std::vector sessions{open(), open(), open(), open(), open()};
  Ints replayed(sessions.size());
  std::vector<std::pair<Future<std::int64_t>, std::int64_t>> calls;
  for (int call = 0; call < 200; ++call) {
    const std::size_t i = call % sessions.size();
    if (call % 7 == 0) {
      sessions[i].reset();
      replayed[i] = 0;
    }
    replayed[i] = replayed[i] * 10 + call % 9;
    calls.emplace_back(sessions[i].submit<std::int64_t>(call % 9), replayed[i]);
  }
  for (const auto& [future, expected] : calls) EXPECT_EQ(future.result(), expected);
}

TEST_F(Sessions, AResetWaitsForNoCall) {
  define_pausing({0});
  const Session session = open();
  const std::vector before{session.submit<int>(9), session.submit<int>(1)};
  paused.take();
  session.reset();
  const auto after = session.submit<int>(2);
  sync();
  EXPECT_EQ(stats().queued, 2U);
  resume();
  EXPECT_EQ(before[1].result(), 91);
  EXPECT_EQ(after.result(), 2);
}

TEST_F(Sessions, ABatchHasItsRowsOnDim) {
  for (const std::int64_t dim : {1, -2}) {
    server.define("f",
                  [](Array state, const Array& x) {
                    EXPECT_THAT(state.sizes, ElementsAre(2, 2, 3));
                    const Array before = state.clone();
                    const std::span<std::int64_t> elements = state.elements<std::int64_t>();
                    for (std::size_t i = 0; i < elements.size(); ++i) {
                      elements[i] += x.elements<std::int64_t>()[i / 3 % 2];
                    }
                    return std::pair(state, transposed(before));
                  },
                  {.batch = Batching{2, Duration::max()},
                   .state = State{.initial = counting_array({2, 3}), .dim = dim}});
    const Session first = open();
    const Session second = open();
    first.submit(10);
    second.call(20);
    const auto of_second = second.submit<Array>(0);
    EXPECT_EQ(first.call<Array>(0).to_vector<std::int64_t>(), ints_from(10, 6));
    EXPECT_EQ(of_second.result().to_vector<std::int64_t>(), ints_from(20, 6));
    server.undefine("f");
  }
}

TEST_F(Sessions, LargeStatesStayApartAsMoreSessionsOpen) {
  constexpr std::int64_t kWidth = 12'000;
  server.define("f", [](const Array& state, const Array& next) { return std::pair(next, state); },
                {.state = State{Array::zeros<std::int64_t>({kWidth})}});
  std::vector<Session> sessions;
  for (int i = 0; i < 7; ++i) sessions.emplace_back(open()).call(counting_array({kWidth}, i));
  for (int i = 0; i < 7; ++i) {
    EXPECT_TRUE(
        same(sessions[i].call(counting_array({kWidth})), leaf(counting_array({kWidth}, i))));
  }
}

TEST_F(Sessions, FillersAndRetriesAdvanceNoStateTwice) {
  server.define(
      "f", append_digits,
      {.batch =
           Batching{
               .max_size = 3, .max_wait = Duration::max(), .sizes = {4}, .isolate_errors = true},
       .state = State{0}});
  const std::vector sessions{open(), open(), open()};
  const auto round = [&](int first, int second, int third) {
    return std::vector{sessions[0].submit<int>(first), sessions[1].submit<int>(second),
                       sessions[2].submit<int>(third)};
  };
  for (const auto& future : round(1, 2, 3)) future.result();
  const auto poisoned = round(4, -1, 5);
  EXPECT_EQ(poisoned[0].result(), 14);
  EXPECT_STREQ(failure_of(poisoned[1]).what(), "no digit");
  EXPECT_EQ(poisoned[2].result(), 35);
  const auto last = round(6, 7, 8);
  EXPECT_THAT((Ints{last[0].result(), last[1].result(), last[2].result()}),
              ElementsAre(146, 27, 358));
}

TEST_F(Sessions, AStateThatDoesNotFitIsNamedAndChangesNothing) {
  const auto spoil = [](Counters state, const std::string& how) {
    const std::int64_t at = ++state.at.elements<std::int64_t>()[0];
    if (how == "throw") throw std::domain_error("no");
    if (how == "shape") state.limit = Array::zeros<std::int64_t>({1, 5});
    if (how == "dtype") state.limit = Array::zeros<float>(state.limit.sizes);
    return std::pair(state, at);
  };
  for (const auto& batch : {std::optional<Batching>(), std::optional(Batching{4})}) {
    server.define("f", spoil,
                  {.batch = batch, .state = State{start_counters(counting_array({2}))}});
    const Session session = open();
    EXPECT_EQ(session.call<int>("fine"), 1);
    EXPECT_EQ(failure_of(session.submit("throw")).kind(), ErrorKind::kRemote);
    for (const char* how : {"shape", "dtype"}) {
      const Error error = failure_of(session.submit(how));
      EXPECT_EQ(error.kind(), ErrorKind::kBatch);
      EXPECT_THAT(error.what(), HasSubstr("'limit'"));
    }
    EXPECT_EQ(session.call<int>("fine"), 2);
    server.undefine("f");
  }
  server.define("f", [](int state) { return state; }, {.state = State{0}});
  EXPECT_THAT(failure_of(open().submit()).what(), HasSubstr("(state, result)"));
}

TEST_F(Sessions, AResultPastTheCallersLimitLeavesTheState) {
  Peer modest({.timeout = kLongEnough, .limits = {.max_message_bytes = 1 << 16}});
  modest.connect(server.listen());
  const auto answer = [](Array state, std::int64_t size) {
    const std::int64_t calls = ++state.elements<std::int64_t>()[0];
    return std::pair(state, counting_array({1, size}, calls));
  };
  for (const auto& batch : {std::optional<Batching>(), std::optional(Batching{4})}) {
    server.define("f", answer, {.batch = batch, .state = State{counting_array({1})}});
    const Session session = modest.open("server", "f");
    EXPECT_THAT(failure_of(session.submit(1 << 14)).what(), HasSubstr("max_message_bytes"));
    EXPECT_THAT(session.call<Array>(1).to_vector<std::int64_t>(), ElementsAre(1));
    server.undefine("f");
  }
}

TEST_F(Sessions, OneMayHoldSeveralRowsAndResetSome) {
  server.define(
      "f", append_digits,
      {.batch = Batching{.max_size = 4, .mode = JoinMode::kCat}, .state = recorded_state()});
  const Session three = open(3);
  const Session two = open(2);
  const auto digits = [](const Ints& given) { return Array::of(given); };
  three.submit(digits({1, 2, 3}));
  two.submit(digits({4, 5}));
  three.reset({false, true, false});
  EXPECT_THAT(three.call<Ints>(digits({6, 7, 8})), ElementsAre(16, 7, 38));
  EXPECT_THAT(failure_of(two.submit(digits({1}))).what(), HasSubstr("rows=2"));
  EXPECT_THAT(two.call<Ints>(digits({1, 2})), ElementsAre(41, 52));

  EXPECT_THROW(two.reset({true}), std::invalid_argument);
  EXPECT_THROW(open(0), std::invalid_argument);
  EXPECT_THAT(failure_in([&] { open(5); }).what(), HasSubstr("max_size is 4"));
  two.close();
  EXPECT_EQ(endings.take(), Ending({3, 4}, EndReason::kClosed));
}

TEST_F(Sessions, AnObjectIsMadeForEachAndGoesWithIt) {
  const State objects{[this] { return std::make_shared<Counted>(alive); }};
  server.define("plain",
                [](const CountedPtr& total, int x) { return std::pair(total, total->value += x); },
                {.state = objects});
  server.define("batched",
                [](const Each<CountedPtr>& totals, const Each<int>& x) {
                  Each<std::int64_t> results;
                  for (std::size_t i = 0; i < x.size(); ++i) {
                    results.push_back(totals[i]->value += x[i]);
                  }
                  return std::pair(totals, results);
                },
                {.batch = Batching{4}, .state = objects});
  for (const char* function : {"plain", "batched"}) {
    const Session first = client.open("server", function);
    const Session second = client.open("server", function);
    first.submit(1);
    second.submit(10);
    EXPECT_EQ(first.call<int>(2), 3);
    EXPECT_EQ(second.call<int>(20), 30);
    EXPECT_EQ(alive, 2);
    first.reset();
    EXPECT_TRUE(eventually([this] { return alive == 1; }));
    EXPECT_EQ(first.call<int>(4), 4);
    first.close();
    second.close();
    EXPECT_TRUE(eventually([this] { return alive == 0; }));
  }
}

TEST_F(Sessions, ObjectsThatAreReplacedAdvanceOnceDespiteRetries) {
  using Digits = std::shared_ptr<const std::int64_t>;
  const auto append = [](Each<Digits> states, const Each<int>& digits) {
    Each<std::int64_t> results;
    for (Digits& state : states) {
      results.push_back(append_digit(*state, digits[results.size()]).first);
      state = std::make_shared<const std::int64_t>(results.back());
    }
    return std::pair(states, results);
  };
  server.define(
      "f", append,
      {.batch = Batching{.max_size = 2, .max_wait = Duration::max(), .isolate_errors = true},
       .state = State{[] { return std::make_shared<const std::int64_t>(7); }}});
  const std::vector sessions{open(), open()};
  const auto innocent = sessions[0].submit<int>(1);
  EXPECT_STREQ(failure_of(sessions[1].submit(-1)).what(), "no digit");
  EXPECT_EQ(innocent.result(), 71);
}

TEST_F(Sessions, AnObjectCanNeitherTravelNorBeReadAsAnotherType) {
  const State objects{[] { return std::make_shared<int>(1); }};
  server.define("f", [](const std::shared_ptr<int>& state) { return std::pair(state, state); },
                {.state = objects});
  EXPECT_EQ(failure_of(open().submit()).kind(), ErrorKind::kEncode);
  server.define("g", [](const CountedPtr& state) { return std::pair(state, 0); },
                {.state = objects});
  EXPECT_EQ(failure_of(client.open("server", "g").submit()).type_name(), "TypeError");
}

TEST_F(Sessions, ACoroutineKeepsItsTurnUntilItEnds) {
  define_later();
  client.define("f",
                [this](int state) -> Future<std::pair<std::int64_t, std::int64_t>> {
                  co_return append_digit(state, co_await client.submit<int>("server", "later"));
                },
                {.state = State{0}});
  const Session session = server.open("client", "f");
  const std::vector futures{session.submit<int>(), session.submit<int>()};
  replies.take()(1);
  replies.take()(2);
  EXPECT_EQ(futures[1].result(), 12);
}

TEST_F(Sessions, AfterACancelledCallThatMayHaveRunOnlyAResetHelps) {
  define_pausing({0});
  const Session session = open();
  const auto running = session.submit(9);
  const auto behind = session.submit(1);
  paused.take();
  EXPECT_TRUE(running.cancel());
  sync();
  resume();
  EXPECT_EQ(failure_of(behind).kind(), ErrorKind::kSessionLost);
  EXPECT_EQ(failure_in([&] { session.call(1); }).kind(), ErrorKind::kSessionLost);
  session.reset();
  EXPECT_EQ(session.call<int>(2), 2);
}

TEST_F(Sessions, ClosingOrDroppingOneLetsItsCallsRun) {
  define_pausing(recorded_state());
  const Session session = open();
  session.submit(9);
  const auto last = session.submit<int>(1);
  session.close();
  EXPECT_EQ(failure_in([&] { session.call(1); }).kind(), ErrorKind::kSessionLost);
  const auto of_dropped = open().submit<int>(5);
  resume();
  EXPECT_EQ(last.result(), 91);
  EXPECT_EQ(of_dropped.result(), 5);
  EXPECT_THAT((std::vector{endings.take(), endings.take()}),
              testing::UnorderedElementsAre(Ending({0}, EndReason::kClosed),
                                            Ending({1}, EndReason::kClosed)));
  EXPECT_THAT(stats().sessions_ended, ElementsAre(2, 0, 0, 0));
}

TEST_F(Sessions, OneIsLostWithItsCallersPeerWhichItMayOutlive) {
  server.define("f", append_digit, {.state = recorded_state()});
  auto leaver = std::make_unique<Peer>();
  leaver->connect(server.listen());
  const Session session = leaver->open("server", "f");
  leaver = nullptr;
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kLost));
  EXPECT_THROW(session.call(1), Error);
}

TEST_F(Sessions, AnIdleOneEndsAndIsNeverSilentlyNew) {
  server.define("f", append_digit,
                {.state = State{.initial = 0, .idle = 1ms, .on_close = record_ending()}});
  const Session session = open();
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kIdle));
  const Error error = failure_in([&] { session.call(1); });
  EXPECT_EQ(error.kind(), ErrorKind::kSessionLost);
  EXPECT_THAT(error.what(), HasSubstr("idle"));
  EXPECT_EQ(failure_in([&] { session.reset(); }).kind(), ErrorKind::kSessionLost);
}

TEST_F(Sessions, UndefiningRunsTheAcceptedCallsAndANewDefinitionRevivesNothing) {
  define_pausing(recorded_state());
  const Session session = open();
  session.submit(9);
  const auto accepted = session.submit<int>(1);
  sync();
  server.undefine("f");
  resume();
  EXPECT_EQ(accepted.result(), 91);
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kUndefined));
  define_pausing({0});
  EXPECT_EQ(failure_in([&] { session.call(1); }).kind(), ErrorKind::kSessionLost);
}

TEST_F(Sessions, ClosingTheServerLosesTheCallsInFlight) {
  define_pausing(recorded_state());
  const Session session = open();
  const std::vector futures{session.submit(9), session.submit(1)};
  paused.take();
  sync();
  server.close();
  for (const auto& future : futures) EXPECT_EQ(failure_of(future).kind(), ErrorKind::kSessionLost);
  resume();
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kUndefined));
}

TEST_F(Sessions, AtMaxSessionsAnOpenWaitsOnlyForAnOnCloseAndReusesItsSlot) {
  const auto slow_close = [this](const Ints& slots, EndReason) { pause(slots); };
  server.define(
      "f",
      [](const Context& context, std::int64_t calls) {
        return std::pair(calls + 1, Ints{context.slots.at(0), calls});
      },
      {.workers = 2, .state = State{.initial = 0, .max_sessions = 2, .on_close = slow_close}});
  const Session first = open();
  const Session second = open();
  EXPECT_THAT(first.call<Ints>(), ElementsAre(0, 0));
  EXPECT_EQ(failure_in([&] { open(); }).kind(), ErrorKind::kOverloaded);
  first.close();
  paused.take();
  std::future<Session> third = std::async(std::launch::async, [this] { return open(); });
  EXPECT_THAT(second.call<Ints>(), ElementsAre(1, 0));
  EXPECT_EQ(third.wait_for(20ms), std::future_status::timeout);
  for (int sessions = 0; sessions < 3; ++sessions) resume();
  EXPECT_THAT(third.get().call<Ints>(), ElementsAre(0, 0));
}

TEST_F(Sessions, WhatOnCloseThrowsIsLoggedAndItsSlotIsFreed) {
  Channel<std::string> lines;
  Peer peer({.log = [&lines](LogLevel level, std::string_view line) {
    if (level == LogLevel::kError) lines.put(std::string(line));
  }});
  const auto refuse = [](const Ints&, EndReason) { throw std::runtime_error("oops"); };
  peer.define("f", append_digit,
              {.state = State{.initial = 0, .max_sessions = 1, .on_close = refuse}});
  peer.open(peer.name(), "f").close();
  EXPECT_THAT(lines.take(), AllOf(HasSubstr("on_close of 'f'"), HasSubstr("oops")));
  EXPECT_EQ(peer.open(peer.name(), "f").call<int>(1), 1);
}

TEST_F(Sessions, TheWrongVerbIsRefusedWithTheRightOne) {
  server.define("f", append_digit, {.state = State{0}});
  EXPECT_THAT(failure_of(client.submit("server", "f", 1)).what(), HasSubstr("open()"));
  EXPECT_THAT(failure_in([&] { stream(1).next(); }).what(), HasSubstr("open()"));
  EXPECT_THAT(failure_in([&] { client.open("server", "ping"); }).what(), HasSubstr("call()"));
  EXPECT_THAT(failure_in([&] { open(2); }).what(), HasSubstr(R"("cat")"));
}

TEST_F(Sessions, AnUnfitStateIsRefusedWhenDefined) {
  const auto refusal = [this](State state, std::optional<Batching> batch = {}) {
    return thrown<std::invalid_argument>([&] {
      server.define("f", append_digits, {.batch = std::move(batch), .state = std::move(state)});
      server.undefine("f");
    });
  };
  EXPECT_THAT(refusal({.initial = 0, .max_sessions = 0}), HasSubstr("max_sessions"));
  EXPECT_THAT(refusal({.initial = 0, .idle = 0s}), HasSubstr("idle"));
  EXPECT_THAT(refusal({.initial = counting_array({2}), .dim = 2}, Batching{2}), HasSubstr("dim 2"));
  // All the sessions would share this one.
  const auto object = std::make_shared<int>(0);
  EXPECT_THAT(refusal({object}, Batching{2}), HasSubstr("Give a function"));
  EXPECT_THAT(refusal({object}), HasSubstr("Give a function"));
  EXPECT_THAT([this] { server.define("f", [] {}, {.state = State{0}}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("must take that first")));
}

}  // namespace
}  // namespace oxcart::test
