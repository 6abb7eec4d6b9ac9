#include <gtest/gtest.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "os/events.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/name_map.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

TEST(Mutex, AdmitsOneThreadAtATimeAndWakesAll) {
  constexpr int kThreads = 6;
  constexpr int kTurns = 5000;
  Mutex mutex;
  int count = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int turn = 0; turn < kTurns; ++turn) {
        const std::scoped_lock lock(mutex);
        const int seen = count;
        if (turn % 64 == 0) std::this_thread::yield();
        count = seen + 1;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(count, kThreads * kTurns);
  const std::unique_lock lock(mutex, std::try_to_lock);
  EXPECT_TRUE(lock.owns_lock());
  EXPECT_FALSE(mutex.try_lock());
}

TEST(NameMap, AgreesWithAMap) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  NameMap<int> map;
  std::map<std::string, int> model;
  for (int step = 0; step < 20'000; ++step) {
    const std::string name(random() % 30, 'n');
    if (step % 1000 == 0) {
      map.clear();
      model.clear();
    } else if (random() % 2 == 0) {
      map.find_or_add(name).second = model[name] = step;
    } else if (const auto* entry = map.find(name)) {
      ASSERT_EQ(entry->second, model.at(name));
      map.erase(entry->first);
      model.erase(name);
    }
    ASSERT_EQ(map.find(name) != nullptr, model.contains(name));
    ASSERT_EQ(map.size(), model.size());
  }
}

TEST(Recycling, KeepsABoundedAmountAndNeverGivesOutTheSameMemoryTwice) {
  std::thread([] {
    std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
    std::vector<Message::Storage> held(4000);
    for (int round = 0; round < 3; ++round) {
      for (std::size_t i = 0; i < held.size(); ++i) {
        held[i] = recycled_storage(random() % 1100);
        std::fill_n(held[i].get(), held[i].get_deleter().size, static_cast<char>(i));
      }
      for (std::size_t i = 0; i < held.size(); ++i) {
        const std::size_t size = held[i].get_deleter().size;
        ASSERT_EQ(std::count(held[i].get(), held[i].get() + size, static_cast<char>(i)), size);
        held[i].reset();
      }
      EXPECT_LE(recycled_bytes(), kMostRecycledBytes);
      EXPECT_EQ(recycled_bytes() > kMostRecycledBytes / 2, kLargestRecycled > 0);
    }
  }).join();
}

TEST(Recycling, KeepsOnlyAsManyOfAnEndedThreadsChunksAsItHasTakenOfThatSize) {
  std::vector<Message::Storage> held(5000);
  std::thread([&] { std::ranges::generate(held, [] { return recycled_storage(100); }); }).join();
  std::thread([&] {
    const std::array taken{recycled_storage(100), recycled_storage(100), recycled_storage(500)};
    held.clear();
    EXPECT_EQ(recycled_bytes(), kLargestRecycled > 0 ? 2 * 128 : 0);
  }).join();
}

TEST(Recycling, KeepsNothingThatComesBackAsItsThreadEnds) {
  struct Last {
    ~Last() {
      storage.reset();
      *kept = recycled_bytes();
    }
    std::size_t* kept = nullptr;
    Message::Storage storage;
  };
  std::size_t kept = 1;
  std::thread([&kept] {
    thread_local Last last;
    last.kept = &kept;
    last.storage = recycled_storage(100);
    recycled_storage(200);
  }).join();
  EXPECT_EQ(kept, 0);
}

bool rings_within(const Alarm& alarm, std::chrono::milliseconds time) {
  pollfd watched{.fd = alarm.fd(), .events = POLLIN, .revents = 0};
  return poll(&watched, 1, static_cast<int>(time.count())) == 1;
}

TEST(Alarm, IsPostponedOnlyIfItWouldRingSoon) {
  const TimePoint now = Clock::now();
  Alarm alarm;
  EXPECT_FALSE(alarm.postpone(now + 1h, now + 2h)) << "it is not set";
  alarm.ring_by(now);
  EXPECT_FALSE(alarm.postpone(now, now + 2h));
  EXPECT_TRUE(rings_within(alarm, 10s));
  EXPECT_TRUE(alarm.postpone(now + 1h, now + 2h));
  EXPECT_FALSE(rings_within(alarm, 0ms));
  alarm.ring_by(now);
  EXPECT_TRUE(rings_within(alarm, 10s));
}

}  // namespace
}  // namespace oxcart::rpc
