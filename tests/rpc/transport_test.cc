// The contract of a stream over each transport, and the parts of the shared-memory one.

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <fstream>

#include "net/socket.h"
#include "os/memory.h"
#include "protocol/outbox.h"
#include "test_node.h"
#include "transport/held_blocks.h"
#include "transport/ring.h"
#include "transport/stream.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kRing = Segment::kRingBytes;

template <typename Writer>
std::size_t put(Writer& writer, std::string_view bytes) {
  return writer.write({&bytes, 1});
}

template <typename Reader>
std::string get(Reader& reader, std::size_t at_most) {
  std::string bytes(at_most, '\0');
  bytes.resize(reader.read(bytes));
  return bytes;
}

class StreamSink final : public ByteSink {
 public:
  explicit StreamSink(Stream& stream) : stream_(stream) {}
  std::size_t write(std::span<const std::string_view> pieces) override {
    return stream_.write(pieces);
  }
  bool defer() override { return false; }
  void on_flushed(Backlog) override {}

 private:
  Stream& stream_;
};

class Streams : public OverEachTransport {
 protected:
  void SetUp() override {
    const Address address = Address::parse(any_address());
    const bool tcp = transport() == "tcp";
    const Fd listener =
        listen_on(tcp ? resolve(address, true).at(0) : Endpoint::of_path(folder_.file("socket")),
                  "the test's address");
    Fd near = start_connect(Endpoint::of_socket(listener.get()));
    ASSERT_TRUE(is_ready(listener.get(), POLLIN, kPatience));
    ASSERT_TRUE(is_ready(near.get(), POLLOUT, kPatience));
    Fd far = accept_from(listener);
    if (transport() == "shm") {
      const auto out = Segment::create(0);
      const auto back = Segment::create(0);
      a = make_shm_stream(std::move(near), out, Segment::map(back->fd(), 0));
      b = make_shm_stream(std::move(far), back, Segment::map(out->fd(), 0));
    } else {
      a = make_socket_stream(std::move(near), transport());
      b = make_socket_stream(std::move(far), transport());
    }
    if (has_token()) secure();
  }

  void secure() {
    const auto context = std::make_shared<TlsContext>(kToken);
    const auto start = [&context](Stream& stream, bool is_server) {
      return std::make_unique<Tls>(context, is_server, [&stream](std::span<char> into) {
        stream.on_readable();
        return stream.read(into);
      });
    };
    const auto advance = [](Tls& tls, Stream& stream) {
      const bool is_up = tls.handshake();
      tls.output().erase(0, put(stream, tls.output()));
      return is_up;
    };
    auto client = start(*a, false);
    auto server = start(*b, true);
    ASSERT_TRUE(eventually([&] {
      const bool client_is_up = advance(*client, *a);
      return advance(*server, *b) && client_is_up;
    }));
    a = make_tls_stream(std::move(a), std::move(client));
    b = make_tls_stream(std::move(b), std::move(server));
    // A TLS stream starts with a read, since its handshake may have left input behind.
    for (Stream* stream : {a.get(), b.get()}) {
      ASSERT_TRUE(stream->has_input());
      ASSERT_EQ(get(*stream, 1), "");
    }
  }

  /// Sleeps as the poller does, so a lost wake-up fails the test.
  static std::string receive(Stream& stream, std::size_t size, std::size_t piece = 1 << 20) {
    std::string bytes;
    while (bytes.size() < size) {
      if (!stream.has_input() && stream.arm()) {
        if (!is_ready(stream.fd(), POLLIN, kPatience)) throw std::logic_error("no wake-up");
        stream.on_readable();
      }
      bytes += get(stream, std::min(piece, size - bytes.size()));
    }
    return bytes;
  }

  static void send_all(Stream& stream, Outbox& outbox) {
    for (StreamSink sink(stream); !outbox.flush(sink) || !stream.flush();) {
      ASSERT_TRUE(is_ready(stream.fd(), stream.is_socket() ? POLLOUT : POLLIN, kPatience));
      if (!stream.is_socket()) stream.on_readable();
    }
  }

  std::unique_ptr<Stream> a;
  std::unique_ptr<Stream> b;

 private:
  TemporaryFolder folder_;
};
INSTANTIATE_FOR(Streams, "tcp", "unix", "shm", "tcp_token", "unix_token");

TEST_P(Streams, StartQuiet) {
  EXPECT_EQ(a->transport(), transport());
  EXPECT_FALSE(a->has_input());
  a->on_readable();
  EXPECT_EQ(get(*a, 10), "");
  EXPECT_TRUE(a->arm());
  EXPECT_FALSE(is_ready(a->fd(), POLLIN));
  ASSERT_EQ(a->adopter() != nullptr, transport() == "shm");
  if (const Adopt adopt = a->adopter()) {
    EXPECT_THROW(adopt({1, 64}), ProtocolError);
  }
}

TEST_P(Streams, JoinPiecesAndWakeAnArmedReader) {
  ASSERT_TRUE(b->arm());
  const std::array<std::string_view, 4> pieces{"", "ab", "", "cde"};
  EXPECT_EQ(a->write(pieces), 5);
  EXPECT_TRUE(is_ready(b->fd(), POLLIN, kPatience));
  EXPECT_EQ(receive(*b, 1), "a");
  EXPECT_FALSE(b->arm());
  EXPECT_EQ(receive(*b, 4, 1), "bcde");
  EXPECT_EQ(put(*b, "back"), 4);
  EXPECT_EQ(receive(*a, 4), "back");
}

TEST_P(Streams, ResumeAfterAShortWrite) {
  const std::string bytes = noise(16 << 20);
  const std::size_t taken = put(*a, bytes);
  ASSERT_LT(taken, bytes.size());
  Outbox rest(/*resumable=*/false);
  rest.add(std::string_view(bytes).substr(taken), nullptr, 1);
  const std::jthread writer([&] { send_all(*a, rest); });
  EXPECT_TRUE(receive(*b, bytes.size(), 100'003) == bytes);
}

TEST_P(Streams, CarrySevenBytesAtATime) {
  const std::string bytes = noise(7000);
  for (std::size_t at = 0; at < bytes.size(); at += 7) {
    ASSERT_EQ(put(*a, std::string_view(bytes).substr(at, 7)), 7);
    ASSERT_EQ(receive(*b, 7, 3), bytes.substr(at, 7));
  }
}

TEST_P(Streams, KeepTheOrderOfCopiedOwnedAndLentBytes) {
  Outbox outbox(/*resumable=*/false);
  StreamSink sink(*a);
  std::string expected;
  for (unsigned i = 1; i <= 60; ++i) {
    std::string bytes = noise(i * i * 31 % 90'001, i);
    expected += bytes;
    const Block owner = copy_to_block(bytes);
    if (i % 3 == 0) outbox.add_copy(std::array<std::string_view, 1>{bytes}, &sink);
    if (i % 3 == 1) outbox.add(view(owner), owner.data, i);
    if (i % 3 == 2) outbox.add(bytes, nullptr, i);
    if (i % 7 == 0) outbox.flush(sink);
    outbox.end_loan(i);
    bytes.assign(bytes.size(), '\0');
  }
  const std::jthread writer([&] { send_all(*a, outbox); });
  EXPECT_TRUE(receive(*b, expected.size()) == expected);
}

TEST_P(Streams, EndAfterTheLastByte) {
  put(*a, "last words");
  a.reset();
  EXPECT_EQ(receive(*b, 10, 3), "last words");
  EXPECT_THROW(receive(*b, 1), StreamEnded);
}

TEST(Segment, GoldenLayout) {
  const auto segment = Segment::create(1 << 20);
  const auto word = [&](std::size_t offset) {
    std::string_view bytes(segment->data() + offset, 8);
    return take<std::uint64_t>(bytes);
  };
  RingWriter writer(*segment);
  RingReader reader(*segment);
  reader.arm();
  const std::string bytes = noise(262'145);
  put(writer, bytes);
  EXPECT_EQ(word(0), 262'144);
  EXPECT_EQ(word(256), 0x1'0000'0001);
  EXPECT_EQ(std::string_view(segment->data() + 4096, 9), bytes.substr(0, 9));
  get(reader, 65'536);
  reader.report_room();
  EXPECT_EQ(word(128), 65'536);
  EXPECT_EQ(word(256), 1);

  const auto arena = std::make_shared<Arena>(segment);
  const auto held = std::make_shared<HeldBlocks>(segment);
  const auto first = arena->place("a");
  const auto second = arena->place("b");
  EXPECT_EQ(first->offset, 266'240 + 64);
  held->adopt({1, first->offset});
  held->adopt({1, second->offset});
  EXPECT_EQ(word(384), second->offset - 64);
  EXPECT_EQ(word(second->offset - 64), 266'240);
  EXPECT_EQ(word(266'240), 0);
  EXPECT_EQ(word(264), 0);
  arena->reserve(1);
  EXPECT_EQ(word(264), 1);

  const Endpoint local = local_endpoint(0xabc);
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(local.get()) + 2, local.size - 2),
            std::string_view("\0oxcart-0000000000000abc", 24));
}

TEST(Segment, MustBeSealedAndOfTheAgreedSize) {
  const Fd unsealed(memfd_create("test", MFD_ALLOW_SEALING), "memfd_create");
  ASSERT_EQ(ftruncate(unsealed.get(), Segment::kArenaOffset), 0);
  EXPECT_THROW(Segment::map(unsealed, 0), ProtocolError);
  EXPECT_THROW(Segment::map(Fd(), 0), ProtocolError);
  const auto segment = Segment::create(4096);
  EXPECT_THROW(Segment::map(segment->fd(), 4095), ProtocolError);
  EXPECT_NE(ftruncate(segment->fd().get(), 0), 0);
}

class Ring : public testing::Test {
 protected:
  const std::shared_ptr<Segment> segment = Segment::create(0);
  RingWriter writer{*segment};
  RingReader reader{*segment};
};

TEST_F(Ring, WrapsAround) {
  for (unsigned round = 1; round <= 20; ++round) {
    const std::string bytes = noise(100'003, round);
    ASSERT_EQ(put(writer, bytes), bytes.size());
    std::string read;
    while (reader.has_input()) read += get(reader, 30'000);
    reader.report_room();
    ASSERT_TRUE(read == bytes);
  }
}

TEST_F(Ring, OwesOneWakeUpPerSleepAtEitherEnd) {
  ASSERT_TRUE(reader.arm());
  EXPECT_EQ(put(writer, noise(kRing + 1)), kRing);
  EXPECT_TRUE(writer.take_wake_request());
  EXPECT_FALSE(writer.take_wake_request());
  EXPECT_EQ(put(writer, "x"), 0);
  for (const bool blocked : {true, false}) {
    get(reader, kRing / 4);
    EXPECT_EQ(reader.report_room(), blocked);
  }
  EXPECT_EQ(put(writer, noise(kRing)), kRing / 2);
}

TEST_F(Ring, RejectsPositionsThatMakeNoSense) {
  segment->control().written = kRing + 1;
  EXPECT_THROW(get(reader, 1), ProtocolError);
  segment->control().read = kRing + 1;
  EXPECT_THROW(put(writer, noise(kRing + 1)), ProtocolError);
}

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
  const std::uint64_t start = looped.data.get() - segment->data() - 64;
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
  if (child == 0) _exit(is_ready(go[0], POLLIN, kPatience) && in_child() ? 0 : 1);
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

TEST(HeldBlocks, AreOutOfAForkedChildsReachWhenThereIsNoMemoryToCopyThem) {
  constexpr std::size_t kHuge = 1 << 30;
  testing::internal::CaptureStderr();
  EXPECT_TRUE(holds_in_child([&] {
    const auto own = std::make_shared<HeldBlocks>(Segment::create(kHuge));
    const Block first = own->adopt({1, Segment::kArenaOffset + 64});
    const Block last = own->adopt({1, kHuge});
    const auto is_readable = [&] { return access(last.data.get(), F_OK) != 0 && errno != EFAULT; };
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * getpagesize() + kHuge / 2, RLIM_INFINITY};
    return setrlimit(RLIMIT_AS, &limit) == 0 && holds_in_child([&] { return !is_readable(); }) &&
           is_readable();
  }));
  EXPECT_CONTAINS(testing::internal::GetCapturedStderr(), "no memory to copy received tensors");
}

}  // namespace
}  // namespace oxcart::rpc
