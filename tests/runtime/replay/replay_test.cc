// The typed Replay, in one process and served.

#include "oxcart/replay.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "../typed_peers.h"
#include "oxcart/base/available_memory.h"
#include "replay/sum_tree.h"

namespace oxcart::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Rows {
  Array number;
  Array wide;
  OXCART_FIELDS(number, wide)
};

constexpr std::int64_t kWidth = 600;  // So that a few rows make a block.

// Every element of a row is its number.
Rows numbered(std::int64_t first, std::int64_t count) {
  Rows rows{Array::zeros<std::int64_t>({count}), Array::zeros<std::int64_t>({count, kWidth})};
  for (std::int64_t i = 0; i < count; ++i) {
    rows.number.elements<std::int64_t>()[i] = first + i;
    std::fill_n(&rows.wide.elements<std::int64_t>()[i * kWidth], kWidth, first + i);
  }
  return rows;
}

std::vector<std::int64_t> numbers_in(const Sample<Rows>& sample) {
  std::vector<std::int64_t> numbers = sample.data.number.to_vector<std::int64_t>();
  const std::span<const std::int64_t> wide = sample.data.wide.elements<std::int64_t>();
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    EXPECT_EQ(wide[i * kWidth], numbers[i]);
    EXPECT_EQ(wide[(i + 1) * kWidth - 1], numbers[i]);
  }
  return numbers;
}

class Replays : public TwoPeers {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  const std::filesystem::path folder = testing::TempDir() + "replay-" + std::to_string(getpid());
  const std::filesystem::path path = folder / "saved";
};

TEST_F(Replays, TakeAndGiveTheProgramsTypes) {
  Replay replay({.capacity = 3, .alpha = 1, .seed = 0});
  EXPECT_THAT([&] { replay.sample(1, 1, 0ms); }, ThrowsMessage<Error>(HasSubstr("min_size")));
  replay.add(numbered(0, 2));
  replay.add(numbered(2, 2), std::vector{0.0, 4.0});
  EXPECT_THROW(replay.add(Array::of({1, 2})), BatchError);
  EXPECT_THROW(replay.update(std::vector{1}, -1), std::invalid_argument);
  EXPECT_EQ(replay.size(), 2);

  const auto sample = replay.sample<Rows>(50);
  EXPECT_EQ(numbers_in(sample), sample.ids.to_vector<std::int64_t>());
  for (std::size_t i = 0; i < 50; ++i) {
    EXPECT_EQ(sample.weights.elements<float>()[i], numbers_in(sample)[i] == 1 ? 1 : 0.25);
  }
  EXPECT_EQ(replay.update(Array::of<std::int64_t>({0, 3}), 0), 1);
  EXPECT_THAT(numbers_in(replay.sample<Rows>(3)), ElementsAre(1, 1, 1));
}

TEST_F(Replays, WindowsOverlapWithinTheRowsOfAnUnroll) {
  Replay replay({.capacity = 7, .window = 2, .seed = 0});
  for (const int first : {0, 10, 20}) {
    replay.add(std::map<std::string, Array>{
        {"obs", Array::of({first, first + 1, first + 2, first + 3}, {4, 1})},
        {"valid", Array::of({first != 20, true, true}, {3, 1})}});
  }
  const auto obs = replay.sample<std::map<std::string, Array>>(40).data["obs"].to_vector<int>();
  ASSERT_EQ(obs.size(), 3 * 40U);
  EXPECT_THAT(std::set(obs.begin(), obs.begin() + 40), ElementsAre(10, 11, 21));
  for (std::size_t i = 40; i < obs.size(); ++i) EXPECT_EQ(obs[i], obs[i - 40] + 1);
}

// Priorities of 1e15 come and go, which would swamp the last ones in a running total.
TEST_F(Replays, DrawsMatchTheirProbabilitiesAfterAHundredMillionUpdates) {
#ifdef OXCART_SANITIZED
  constexpr std::int64_t kUpdates = 200'000;
#else
  constexpr std::int64_t kUpdates = 100'000'000;
#endif
  constexpr std::int64_t kItems = 4090;
  constexpr std::int64_t kBatch = 500;
  constexpr std::int64_t kDraws = 200'000;
  Replay replay({.capacity = kItems, .alpha = 1, .seed = 0});
  replay.add(Array::zeros<bool>({kItems}));
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): tests are seeded.
  std::vector<Tree> ids;
  std::vector<Tree> priorities;
  for (int i = 0; i < 101; ++i) {
    std::vector<std::int64_t> some(kBatch);
    std::ranges::generate(some, [&] { return random() % kItems; });
    ids.push_back(to_tree(Array::of(some)));
    std::vector<double> wild(kBatch);
    std::ranges::generate(wild, [&] { return std::pow(1.001, random() % 70'000) * 1e-15; });
    priorities.push_back(to_tree(Array::of(wild)));
  }
  for (std::int64_t i = 0; i < kUpdates / kBatch; ++i) {
    replay.update(ids[i % 101], priorities[i % 100]);
  }
  ASSERT_EQ(replay.stats().updated, kUpdates);
  double total = 0;
  for (std::int64_t id = 0; id < kItems; ++id) {
    replay.update(id, static_cast<double>(id % 4) * 1e-9);
    total += static_cast<double>(id % 4);
  }

  std::vector<double> counts(kItems);
  for (const std::int64_t id : replay.sample(kDraws).ids.to_vector<std::int64_t>()) ++counts[id];
  double statistic = 0;  // Pearson's.
  for (std::int64_t id = 0; id < kItems; ++id) {
    const double expected = kDraws * static_cast<double>(id % 4) / total;
    if (expected == 0) {
      ASSERT_EQ(counts[id], 0);
    } else {
      statistic += (counts[id] - expected) * (counts[id] - expected) / expected;
    }
  }
  const auto freedom = static_cast<double>(replay.size() - 1);
  EXPECT_NEAR(statistic, freedom, 4 * std::sqrt(2 * freedom));
}

TEST_F(Replays, APointOnAnEdgeNeverFindsAMassOfZero) {
  for (const std::int64_t size : {3, 8, 9, 65, 600}) {
    const Array memory = Array::zeros<std::uint8_t>({SumTree::bytes_for(size)});
    SumTree tree(size, memory.data);
    tree.set(1, 0.1);
    tree.set(size - 1, 0.2);
    tree.refresh(0, size);
    std::vector points{0.0, 0.1, tree.total()};
    std::vector<std::int64_t> slots(3);
    tree.find(points, slots);
    EXPECT_THAT(slots, ElementsAre(1, size - 1, size - 1));
    EXPECT_EQ(tree.least(), 0.1);
  }
}

TEST_F(Replays, ServedCallsWaitInTheQueueUntilTheyCanRunOrEnd) {
  Replay replay({.capacity = 8});
  server.expose(replay, "r_");
  const auto served = client.submit<Sample<Rows>>("server", "r_sample", 9, keyword("beta", 0.5));
  const auto impatient = client.submit("server", "r_sample", 1, keyword("timeout", 0.001));
  auto cancelled = client.submit("server", "r_sample", 1);
  EXPECT_EQ(failure_of(impatient).kind(), ErrorKind::kTimeout);
  cancelled.cancel();
  EXPECT_EQ(client.call<int>("server", "r_len"), 0);
  replay.add(numbered(5, 1));
  EXPECT_THAT(numbers_in(served.result()), testing::Each(5));
  EXPECT_EQ(client.call<int>("server", "r_update", served.result().ids, 0), 9);
  EXPECT_EQ(server.stats().functions["r_sample"].replay->sampled, 9);

  const auto last = client.submit("server", "r_sample", 1);
  sync();
  server.close();
  EXPECT_EQ(failure_of(last).kind(), ErrorKind::kPeerLost);
}

TEST_F(Replays, ThreadsCallersAndSavesShareOne) {
  constexpr int kTurns = 60;
  Replay replay({.capacity = 300, .alpha = 0.5, .samples_per_insert = 1});
  server.expose(replay);
  const auto repeat = [](auto turn) {
    return std::async(std::launch::async, [turn] {
      for (int i = 0; i < kTurns; ++i) turn(i);
    });
  };
  std::array threads{
      repeat([&](int i) { replay.add(numbered(20 * i, 20), std::nullopt, kLongEnough); }),
      repeat([&](int i) { client.call<void>("server", "add", numbered(20 * i, 20), 2); }),
      repeat([&](int) {
        const auto sample = replay.sample<Rows>(20, 1, kLongEnough);
        replay.update(sample.ids, numbers_in(sample).size());
      }),
      repeat([&](int) {
        const auto sample = client.call<Sample<Rows>>("server", "sample", 20);
        client.call<int>("server", "update", sample.ids, numbers_in(sample).size());
      })};
  do {
    replay.save(path);
    if (Replay loaded = Replay::load(path); loaded.stats().sampled < loaded.stats().inserted) {
      numbers_in(loaded.sample<Rows>(100));
    }
  } while (threads.back().wait_for(0s) != std::future_status::ready);
  for (auto& thread : threads) thread.get();
  EXPECT_EQ(replay.stats().inserted, 40 * kTurns);
  EXPECT_EQ(replay.stats().sampled, 40 * kTurns);
}

TEST_F(Replays, AFileThatIsCutAnywhereIsRefused) {
  Replay replay({.capacity = 4});
  replay.add(Array::of({1, 2, 3, 4, 5}));
  replay.save(path);
  EXPECT_EQ(Replay::load(path).sample<std::vector<int>>(20).data,
            replay.sample<std::vector<int>>(20).data);
  for (auto size = std::filesystem::file_size(path); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    ASSERT_THAT([&] { Replay::load(path); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("saved': it is cut short")));
  }
}

TEST_F(Replays, AvailableMemoryIsTheLeastOfTheHostsAndItsGroups) {
  const auto write = [this](const std::string& name, const char* text) {
    std::filesystem::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << text;
  };
  write("proc/meminfo", "MemFree: 1 kB\nMemAvailable: 100 kB\n");
  write("proc/self/cgroup", "0::/job/step\n4:memory:/old\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  EXPECT_EQ(available_memory(folder), 102'400);
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 7000\n");
  EXPECT_EQ(available_memory(folder), 8000);
  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/old/memory.stat", "rss 1\ntotal_rss 2000\n");
  EXPECT_EQ(available_memory(folder), 3000);
}

}  // namespace
}  // namespace oxcart::test
