// Streams that share batches.

#include <algorithm>
#include <variant>

#include "fixture.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class SteppedStreams : public WitnessedPeers {
 protected:
  void define_counters(Batching batch) {
    server.define("f", Steps{start_counters, step_counters, record_ending()},
                  {.batch = std::move(batch)});
  }

  // Each step reports its slots, and waits.
  void define_pausing(std::int64_t max_size) {
    const auto step = [this](const Context& context, const Counters& state) {
      pause(context.slots);
      return step_counters(state);
    };
    server.define("f", Steps{start_counters, step}, {.batch = Batching{max_size}});
  }
  Ints next_step() {
    resume();
    return paused.take();
  }
};

TEST_F(SteppedStreams, CallsJoinAndLeaveBetweenStepsAndAtMostMaxSizeRun) {
  define_pausing(2);
  const auto first = stream(2);
  EXPECT_THAT(paused.take(), ElementsAre(0));
  const auto second = stream(3);
  const auto third = stream(1);
  sync();
  EXPECT_THAT(next_step(), ElementsAre(0, 1));
  EXPECT_EQ(stats().queued, 1U);
  EXPECT_THAT(next_step(), ElementsAre(1, 0));
  EXPECT_THAT(next_step(), ElementsAre(1));
  resume();
  EXPECT_THAT(read_items(first), ElementsAre(1, 2));
  EXPECT_THAT(read_items(second), ElementsAre(1, 2, 3));
  EXPECT_THAT(read_items(third), ElementsAre(1));
  EXPECT_EQ(stats().items, 6U);
}

TEST_F(SteppedStreams, ARowWhoseReaderHasLeftIsDroppedAtTheNextStep) {
  define_pausing(2);
  const auto leaving = stream(kEndless);
  paused.take();
  const auto staying = stream(2);
  sync();
  EXPECT_THAT(next_step(), ElementsAre(0, 1));
  leaving.close();
  sync();
  EXPECT_THAT(next_step(), ElementsAre(1));
  resume();
  EXPECT_THAT(read_items(staying), ElementsAre(1, 2));
}

TEST_F(SteppedStreams, ARowWhoseReaderLagsSitsStepsOutAmongFillers) {
  define_counters({.max_size = 3, .sizes = {3}});
  const auto lagging = stream(300);
  EXPECT_EQ(read_items(stream(400)), ints_from(1, 400));
  EXPECT_LE(stats().items, 400U + 128U);
  EXPECT_EQ(read_items(lagging), ints_from(1, 300));
}

TEST_F(SteppedStreams, OnCloseIsToldWhyEachRowEnded) {
  define_counters({4});
  read_items(stream(1));
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kClosed));
  stream(kEndless).next();
  EXPECT_EQ(endings.take().second, EndReason::kClosed);

  const auto stopped = stream(kEndless);
  stopped.next();
  server.close();
  EXPECT_EQ(endings.take().second, EndReason::kUndefined);
  EXPECT_EQ(failure_in([&] { read_items(stopped); }).kind(), ErrorKind::kPeerLost);
}

TEST_F(SteppedStreams, ARowIsLostWhenItsReadersPeerCloses) {
  define_counters({4});
  const auto running = stream(kEndless);
  running.next();
  client.close();
  EXPECT_EQ(endings.take(), Ending({0}, EndReason::kLost));
  EXPECT_EQ(stats().streams, 0U);
}

TEST_F(SteppedStreams, UndefiningLetsTheAcceptedCallsFinish) {
  define_counters({1});
  const std::vector accepted{stream(200), stream(2)};
  sync();
  server.undefine("f");
  EXPECT_EQ(read_items(accepted[0]), ints_from(1, 200));
  EXPECT_EQ(read_items(accepted[1]), ints_from(1, 2));
}

TEST_F(SteppedStreams, TheStateMayBeObjectsOfPaddedArgumentsAndARowMayFailAlone) {
  const auto start = [this](const PaddedArray& prompts) {
    Each<CountedPtr> lengths;
    for (const Array& prompt : prompts.unpad()) {
      lengths.emplace_back(std::make_shared<Counted>(alive))->value = prompt.sizes[0];
    }
    return lengths;
  };
  const auto step = [](const Each<CountedPtr>& left) {
    Each<std::variant<std::int64_t, Failure>> items;
    std::vector<bool> done;
    for (const CountedPtr& row : left) {
      items.emplace_back(row->value);
      if (row->value == 4) items.back() = Failure{"ValueError", "four", {}};
      done.push_back(--row->value == 0);
    }
    return std::tuple(left, items, done);
  };
  server.define("f", Steps{start, step}, {.batch = Batching{2, Duration::max()}});
  const auto failing = client.stream<std::int64_t>("server", "f", ints_from(0, 5));
  const auto fine = client.stream<std::int64_t>("server", "f", ints_from(0, 3));
  EXPECT_EQ(failing.next(), 5);
  EXPECT_STREQ(failure_in([&] { failing.next(); }).what(), "four");
  EXPECT_THAT(read_items(fine), ElementsAre(3, 2, 1));
  EXPECT_TRUE(eventually([this] { return alive == 0; }));
}

TEST_F(SteppedStreams, IsolatingErrorsFailsOneRowAndRepeatsNoItem) {
  const auto step = [](const Counters& state) {
    const CountersStep next = step_counters(state);
    if (std::ranges::count(state.limit.elements<std::int64_t>(), -1) > 0) {
      throw std::domain_error("no limit");
    }
    return next;
  };
  server.define(
      "f", Steps{start_counters, step},
      {.batch = Batching{.max_size = 3, .max_wait = Duration::max(), .isolate_errors = true}});
  const std::vector all{stream(3), stream(-1), stream(2)};
  EXPECT_THAT(read_items(all[0]), ElementsAre(1, 2, 3));
  EXPECT_STREQ(failure_in([&] { all[1].next(); }).what(), "no limit");
  EXPECT_THAT(read_items(all[2]), ElementsAre(1, 2));
}

TEST_F(SteppedStreams, AStartOrAStepThatGoesWrongFailsItsRowsAndFreesThem) {
  const auto start = [](const Array& limit) {
    if (limit.elements<std::int64_t>()[0] == 0) throw std::domain_error("no start");
    return start_counters(limit);
  };
  const auto step = [](const Counters& state) {
    auto [next, items, done] = step_counters(state);
    if (state.limit.elements<std::int64_t>()[0] == -1) next.at = Array::zeros<float>({1});
    if (state.limit.elements<std::int64_t>()[0] == -2) done.push_back(true);
    return CountersStep(next, items, done);
  };
  server.define("f", Steps{start, step, record_ending()}, {.batch = Batching{1}});
  for (const auto& [limit, message] : {std::pair(0, "no start"), {-1, "'at'"}, {-2, "done"}}) {
    const auto failing = stream(limit);
    EXPECT_THAT(failure_in([&] { failing.next(); }).what(), HasSubstr(message));
    EXPECT_EQ(endings.take(), Ending({0}, EndReason::kClosed));
  }
  EXPECT_THAT(read_items(stream(2)), ElementsAre(1, 2));
}

TEST_F(SteppedStreams, UnfitOptionsAreRefused) {
  const Steps steps{start_counters, step_counters};
  const Batching cat{.max_size = 2, .mode = JoinMode::kCat};
  for (const DefineOptions& options : {DefineOptions{},
                                       {.batch = cat},
                                       {.batch = Batching{2}, .workers = 2},
                                       {.batch = Batching{2}, .state = State{0}}}) {
    EXPECT_THROW(server.define("f", steps, options), std::invalid_argument);
  }
  const Steps two_parameters{start_counters, append_digits};
  EXPECT_THROW(server.define("f", two_parameters, {.batch = Batching{2}}), std::invalid_argument);
}

}  // namespace
}  // namespace oxcart::test
