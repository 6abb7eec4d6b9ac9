#include "oxcart/base/serial_executor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <future>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace oxcart {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

// Keeps an executor busy until `open`, so that a test can fill its queue.
class Gate {
 public:
  explicit Gate(SerialExecutor& executor) {
    std::promise<void> entered;
    const std::future<void> has_entered = entered.get_future();
    executor.post([entered = std::make_shared<std::promise<void>>(std::move(entered)),
                   opened = opened_.get_future().share()] {
      entered->set_value();
      opened.wait();
    });
    has_entered.wait();
  }
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

void wait_for_queued_tasks(SerialExecutor& executor) { Gate(executor).open(); }

bool has_thread(const std::string& name) {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string found;
    std::ifstream(task.path() / "comm") >> found;
    if (found == name) return true;
  }
  return false;
}

TEST(SerialExecutor, RunsTasksInOrderAndThenTheLast) {
  std::vector<int> order;
  SerialExecutor executor("test");
  for (int i = 0; i < 3; ++i) executor.post([&order, i] { order.push_back(i); });
  executor.stop([&] { order.push_back(executor.is_current() ? 3 : -1); });
  executor.stop([&] { order.push_back(4); });
  EXPECT_FALSE(executor.post([&] { order.push_back(5); }));
  EXPECT_TRUE(executor.join());
  EXPECT_FALSE(executor.is_current());
  EXPECT_THAT(order, ElementsAre(0, 1, 2, 3));
}

TEST(SerialExecutor, StartsItsThreadWithTheFirstTask) {
  SerialExecutor executor("lazy-test");
  EXPECT_FALSE(has_thread("lazy-test"));
  wait_for_queued_tasks(executor);
  EXPECT_TRUE(has_thread("lazy-test"));
}

TEST(SerialExecutor, RunsDueTasksFirstAndDropsThoseNotDueAtAStop) {
  std::vector<int> order;
  SerialExecutor executor("test");
  Gate gate(executor);
  const TimePoint now = Clock::now();
  executor.post([&] { order.push_back(3); });
  executor.post_at(now + 1h, [&] { order.push_back(4); });
  executor.post_at(now - 1ms, [&] { order.push_back(2); });
  executor.post_at(now - 2ms, [&] { order.push_back(1); });
  gate.open();
  wait_for_queued_tasks(executor);
  executor.stop();
  executor.join();
  EXPECT_THAT(order, ElementsAre(1, 2, 3));
}

TEST(SerialExecutor, WakesForATimedTaskNoEarlierThanItsTime) {
  std::promise<TimePoint> ran;
  SerialExecutor executor("test");
  executor.post_at(Clock::now() + 1h, [] {});
  const TimePoint time = Clock::now() + 5ms;
  executor.post_at(time, [&] { ran.set_value(Clock::now()); });
  EXPECT_GE(ran.get_future().get(), time);
}

TEST(SerialExecutor, RunsTheAlarmOnceForManyRequests) {
  int alarms = 0;
  SerialExecutor executor("test");
  executor.on_alarm([&] { ++alarms; });
  Gate gate(executor);
  for (const Duration wait : {1h, 0h, 0h, 2h}) executor.alarm_by(Clock::now() + wait);
  gate.open();
  wait_for_queued_tasks(executor);
  EXPECT_EQ(alarms, 1);
}

TEST(SerialExecutor, ReportsATaskThatThrowsAndGoesOn) {
  std::vector<std::string> seen;
  SerialExecutor executor("test");
  executor.on_error([&](const std::exception& error) { seen.emplace_back(error.what()); });
  executor.post([] { throw std::runtime_error("first"); });
  executor.stop([&] { seen.emplace_back("second"); });
  executor.join();
  EXPECT_THAT(seen, ElementsAre("first", "second"));
}

TEST(SerialExecutor, CancelDropsWhatHasNotBegun) {
  bool has_run = false;
  SerialExecutor executor("test");
  Gate gate(executor);
  executor.post([&] { has_run = true; });
  executor.cancel();
  gate.open();
  executor.join();
  EXPECT_FALSE(has_run);
}

TEST(SerialExecutor, ReleasesHandlersThatOwnIt) {
  for (const bool is_started : {false, true}) {
    auto executor = std::make_shared<SerialExecutor>("test");
    executor->on_alarm([executor] {});
    executor->on_error([executor](const std::exception&) {});
    if (is_started) executor->start();
    executor->stop();
    executor->join();
    EXPECT_EQ(executor.use_count(), 1);
  }
}

TEST(SerialExecutor, MayBeDestroyedByItsOwnTask) {
  std::promise<void> done;
  auto executor = std::make_unique<SerialExecutor>("test");
  Gate gate(*executor);
  executor->post([&] {
    EXPECT_FALSE(executor->join());
    executor.reset();
  });
  executor->post([&] { done.set_value(); });
  gate.open();
  done.get_future().wait();
}

TEST(SerialExecutor, LeavesAStuckTaskBehind) {
  auto executor = std::make_unique<SerialExecutor>("test");
  Gate gate(*executor);
  executor->stop();
  EXPECT_FALSE(executor->join(Clock::now() + 1ms));
  executor->detach();
  executor.reset();
  gate.open();
}

TEST(SerialExecutor, DeferredTaskIsPostedOnceAndMayOutliveIt) {
  int runs = 0;
  auto executor = std::make_unique<SerialExecutor>("test");
  const SerialExecutor::Task early = executor->defer([&] { ++runs; });
  const SerialExecutor::Task late = executor->defer([&] { ++runs; });
  early();
  early();
  executor.reset();
  late();
  EXPECT_EQ(runs, 1);
}

TEST(SerialExecutor, RefusesTasksAndWaitsForNothingInAForkedChild) {
  auto executor = std::make_unique<SerialExecutor>("test");
  wait_for_queued_tasks(*executor);
  const pid_t child = fork();
  if (child == 0) {
    const bool is_posted = executor->post([] {});
    executor.reset();
    _exit(is_posted ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace oxcart
