// Blocks in shared memory: how they are placed, held and freed, across forks too.

#include "transport/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <fstream>

#include "os/memory.h"
#include "test_node.h"
#include "transport/held_blocks.h"

namespace oxcart::rpc {
namespace {

class Arenas : public testing::Test {
 protected:
  static constexpr std::size_t kBytes = 1 << 20;

  /// Empty when there is no room.
  Block hand_over(std::string_view bytes) {
    const auto placement = arena->place(bytes);
    if (!placement) return {};
    placement->sent = true;
    return held->adopt({bytes.size(), placement->offset});
  }

  bool is_all_free() { return arena->place(std::string(kBytes - 64, 'x')) != nullptr; }

  std::size_t bytes_backed() const {
    struct stat status{};
    fstat(segment->fd().get(), &status);
    return status.st_blocks * 512;
  }

  const std::shared_ptr<Segment> segment = Segment::create(kBytes);
  const std::shared_ptr<Arena> arena = std::make_shared<Arena>(segment);
  const std::shared_ptr<HeldBlocks> held = std::make_shared<HeldBlocks>(segment);
};

TEST_F(Arenas, HoldABlockUntilItsLastReferenceOrItsUnsentPlacementGoes) {
  EXPECT_EQ(arena->place(std::string(kBytes - 63, 'x')), nullptr);
  EXPECT_TRUE(is_all_free());
  std::shared_ptr<char> reference = hand_over("x").data;
  EXPECT_FALSE(is_all_free());
  reference.reset();
  EXPECT_TRUE(is_all_free());
}

TEST_F(Arenas, NeverOverlapBlocksAndJoinTheirGaps) {
  std::minstd_rand random(5);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  std::array<std::pair<Block, std::string>, 24> slots;
  int refused = 0;
  for (unsigned round = 1; round <= 1000; ++round) {
    auto& [block, bytes] = slots.at(random() % slots.size());
    ASSERT_TRUE(!block.data || view(block) == bytes) << "round " << round;
    bytes = noise(random() % 100'000, round);
    block = hand_over(bytes);
    refused += block.data ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
  slots = {};
  EXPECT_TRUE(is_all_free());
}

TEST_F(Arenas, GiveIdleMemoryBack) {
  Block kept = hand_over("kept");
  hand_over(noise(900'000));
  EXPECT_EQ(arena->trim(), Arena::kTrimEvery);
  const std::size_t before = bytes_backed();
  EXPECT_EQ(arena->trim(), Arena::kTrimEvery);
  EXPECT_GE(before - bytes_backed(), 900'000);
  EXPECT_EQ(view(kept), "kept");
  kept = {};
  arena->trim();
  EXPECT_EQ(arena->trim(), Duration::max());
  EXPECT_TRUE(is_all_free());
}

TEST_F(Arenas, SurviveNonsenseFromTheReader) {
  const Block kept = hand_over("kept");
  const Block looped = hand_over("looped");
  const std::uint64_t start = Segment::kArenaOffset + (looped.data.get() - kept.data.get());
  std::memcpy(segment->data() + start, &start, sizeof start);
  for (const std::uint64_t top : {std::uint64_t{1}, ~std::uint64_t{0}, start}) {
    segment->control().released = top;
    EXPECT_EQ(view(hand_over("next")), "next");
  }
  EXPECT_EQ(view(kept), "kept");
}

TEST_F(Arenas, RejectBlocksOutsideThem) {
  constexpr std::uint64_t kFirst = Segment::kArenaOffset + 64;
  for (const BlockEntry& entry : std::vector<BlockEntry>{{1, kFirst - 64},
                                                         {1, kFirst + 1},
                                                         {kBytes - 63, kFirst},
                                                         {~0ULL, kFirst},
                                                         {0, ~63ULL}}) {
    EXPECT_THROW(held->adopt(entry), ProtocolError);
  }
}

TEST_F(Arenas, KeepOnlyTheHeldPagesOnceTheLinkHasEnded) {
  const auto pages_backed = [&] { return (bytes_backed() - Segment::kArenaOffset) / 4096; };
  std::vector<Block> blocks(9);
  for (unsigned i = 0; i < 9; ++i) blocks[i] = hand_over(noise(10 * 4096 - 64, i + 1));
  const auto never_read = arena->place(noise(100'000));
  for (const int i : {0, 3, 4, 8}) blocks[i] = {};
  held->end_link();
  std::size_t left = 5;
  for (const unsigned i : {6, 1, 7, 2, 5}) {
    EXPECT_EQ(pages_backed(), 10 * left--);
    EXPECT_TRUE(view(blocks[i]) == noise(10 * 4096 - 64, i + 1));
    blocks[i] = {};
  }
  EXPECT_EQ(pages_backed(), 0);
}

TEST_F(Arenas, KeepAPageThatAHeldBlockSharesWithAReleasedOne) {
  const std::string bytes = noise(20'000);
  const auto whole = arena->place(bytes);
  Block before = held->adopt({5000, whole->offset});
  const Block kept = held->adopt({5000, whole->offset + 5120});
  Block behind = held->adopt({5000, whole->offset + 10'240});
  held->end_link();
  before = behind = {};
  EXPECT_TRUE(view(kept) == bytes.substr(5120, 5000));
  EXPECT_EQ(bytes_backed() - Segment::kArenaOffset, 2 * 4096);
}

TEST_F(Arenas, KeepWhatTheWriterHasReservedWhenTheLinkEnds) {
  const std::string bytes = noise(50'000);
  Block received = hand_over(bytes);
  const Block reserved = arena->reserve(bytes.size());
  bytes.copy(reserved.data.get(), bytes.size());
  held->end_link();
  const auto before = bytes_backed();
  received = {};
  EXPECT_LT(bytes_backed(), before);
  EXPECT_TRUE(view(reserved) == bytes);
}

TEST_F(Arenas, ReserveNothingOnceTheReaderIsFreeingThem) {
  held->end_link();
  EXPECT_EQ(arena->reserve(1).data, nullptr);
}

/// Forks, runs `in_parent` and then `in_child`, and returns what that returns.
template <typename Child, typename Parent = void (*)()>
bool holds_in_child(Child in_child, Parent in_parent = [] {}) {
  std::array<int, 2> go{};
  if (pipe(go.data()) != 0) throw_errno("pipe");
  const pid_t child = fork();
  if (child < 0) throw_errno("fork");
  if (child == 0) _exit(is_ready(go[0], POLLIN, kLongTimeout) && in_child() ? 0 : 1);
  in_parent();
  EXPECT_EQ(write(go[1], "", 1), 1);
  int status = -1;
  waitpid(child, &status, 0);
  for (const int fd : go) close(fd);
  return status == 0;
}

TEST_F(Arenas, LeaveAForkedChildItsBlocksWhateverTheParentDoes) {
  Block reused = hand_over(noise(50'000, 1));
  const Block changed = hand_over(noise(50'000, 2));
  Block removed = hand_over(noise(50'000, 3));
  const auto are_intact = [&] {
    return view(reused) == noise(50'000, 1) && view(changed) == noise(50'000, 2) &&
           view(removed) == noise(50'000, 3);
  };
  EXPECT_TRUE(holds_in_child([&] { return are_intact() && holds_in_child(are_intact); },
                             [&] {
                               const char* const place = reused.data.get();
                               reused = {};
                               reused = hand_over(noise(50'000, 4));
                               EXPECT_EQ(reused.data.get(), place);
                               ++*changed.data;
                               held->end_link();
                               removed = {};
                             }));
}

TEST_F(Arenas, LeaveTheParentItsBlocksWhateverAForkedChildDoes) {
  Block released = hand_over(noise(50'000));
  const Block changed = hand_over("parent");
  const auto not_yet_read = arena->place("later");
  for (const bool ended : {false, true}) {
    if (ended) held->end_link();
    EXPECT_TRUE(holds_in_child([&] {
      *changed.data = 'P';
      held->end_link();
      released = {};
      return view(changed) == "Parent";
    }));
    EXPECT_EQ(view(changed), "parent");
    EXPECT_TRUE(view(released) == noise(50'000));
    EXPECT_EQ(segment->control().released, 0);
    if (ended) break;
    EXPECT_STREQ(segment->data() + not_yet_read->offset, "later");
  }
}

TEST_F(Arenas, CanBeForkedWhileOtherThreadsAdoptAndRelease) {
  const Block kept = hand_over("kept");
  const auto churn = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      EXPECT_EQ(view(hand_over("passing")), "passing");
      const HeldBlocks of_another_link(segment);
    }
  };
  const std::array threads{std::jthread(churn), std::jthread(churn)};
  // The child frees nothing: a sanitizer's allocator may have been locked by another thread.
  for (int round = 0; round < 20; ++round) {
    EXPECT_TRUE(holds_in_child([&] {
      held->end_link();
      return view(kept) == "kept";
    }));
  }
}

TEST_F(Arenas, GiveAForkedChildItsOwnCopyOfWhatTheWriterHasReserved) {
  const Block reserved = arena->reserve(6);
  std::string_view("parent").copy(reserved.data.get(), 6);
  EXPECT_TRUE(holds_in_child(
      [&] {
        *reserved.data = 'P';
        return view(reserved) == "Parent";
      },
      [&] { reserved.data.get()[5] = 'T'; }));
  EXPECT_EQ(view(reserved), "parenT");
}

/// The parameter says whether the link has ended before the fork.
class LargeHoldings : public Arenas, public testing::WithParamInterface<bool> {
 protected:
  static constexpr std::size_t kLarge = HeldBlocks::kMostCopiedForChild + 5000;

  void end_link_if_asked() {
    if (GetParam()) held->end_link();
  }
};
INSTANTIATE_TEST_SUITE_P(, LargeHoldings, testing::Bool());

TEST_P(LargeHoldings, LeaveSharedMemoryAtAForkAndKeepTheirValuesOnBothSides) {
  Block released = hand_over(noise(kLarge, 1));
  const Block changed = hand_over(noise(kLarge, 2));
  const auto are_intact = [&] {
    return view(released) == noise(kLarge, 1) && view(changed) == noise(kLarge, 2);
  };
  end_link_if_asked();
  EXPECT_TRUE(holds_in_child([&] { return ++*changed.data, true; }));
  EXPECT_TRUE(are_intact());
  EXPECT_LE(bytes_backed() - Segment::kArenaOffset, 2 * 4096);
  EXPECT_TRUE(holds_in_child([&] { return are_intact() && holds_in_child(are_intact); },
                             [&] {
                               released = {};
                               ++*changed.data;
                             }));
  EXPECT_TRUE(view(changed).substr(1) == noise(kLarge, 2).substr(1));
}

// The thread sanitizer takes mapping a page again for writing to it.
[[gnu::no_sanitize("thread")]] void count_in_each_page(std::span<volatile std::uint32_t> words) {
  for (std::size_t i = 0; i < words.size(); i += 1024) words[i] = words[i] + 1;
}

TEST_P(LargeHoldings, LoseNoWriteThatAnotherThreadMakesDuringTheFork) {
  const Block counters = hand_over(std::string(kLarge, '\0'));
  end_link_if_asked();
  const std::span words(reinterpret_cast<volatile std::uint32_t*>(counters.data.get()), kLarge / 4);
  std::atomic<std::uint32_t> rounds = 0;
  {
    const std::jthread writer([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++rounds) count_in_each_page(words);
    });
    ASSERT_TRUE(eventually([&] { return rounds > 0; }));
    EXPECT_TRUE(holds_in_child([] { return true; }));
  }
  for (std::size_t i = 0; i < words.size(); i += 1024) ASSERT_EQ(+words[i], rounds);
}

TEST_F(Arenas, ReuseThePlaceOfABlockThatAForkHasMadePrivate) {
  constexpr std::size_t kMost = kBytes - 64;
  for (unsigned round = 1; round <= 3; ++round) {
    const Block block = hand_over(noise(kMost, round));
    EXPECT_TRUE(holds_in_child([&] { return view(block) == noise(kMost, round); }));
    EXPECT_TRUE(view(block) == noise(kMost, round));
  }
  EXPECT_EQ(bytes_backed(), Segment::kArenaOffset + kBytes);
}

TEST_F(Arenas, HandOverCopiesToAReaderThatHasNoDescriptor) {
  const auto mapped = Segment::map(segment->fd(), kBytes);
  mapped->close_fd();
  const auto placement = arena->place("copied");
  placement->sent = true;
  const Block block = std::make_shared<HeldBlocks>(mapped)->adopt({6, placement->offset});
  EXPECT_TRUE(is_all_free());
  EXPECT_EQ(view(block), "copied");
}

TEST(HeldBlocks, ReachAForkedChildWhenThereIsNoAddressSpaceToCopyThem) {
  constexpr std::size_t kHuge = 1 << 30;
  EXPECT_TRUE(holds_in_child([&] {
    const auto own = std::make_shared<HeldBlocks>(Segment::create(kHuge));
    const Block first = own->adopt({1, Segment::kArenaOffset + 64});
    const Block last = own->adopt({1, kHuge});
    *last.data = 'a';
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * getpagesize() + kHuge / 2, RLIM_INFINITY};
    return setrlimit(RLIMIT_AS, &limit) == 0 &&
           holds_in_child([&] { return std::exchange(*last.data, 'c') == 'a'; },
                          [&] { *last.data = 'b'; }) &&
           *last.data == 'b';
  }));
}

}  // namespace
}  // namespace oxcart::rpc
