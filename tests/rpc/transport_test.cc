// The contract of a stream over each transport, and the ring and layout of the shared-memory one.

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstddef>

#include "net/socket.h"
#include "os/memory.h"
#include "protocol/outbox.h"
#include "test_node.h"
#include "transport/byte_stream.h"
#include "transport/held_blocks.h"
#include "transport/ring.h"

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
  explicit StreamSink(ByteStream& stream) : stream_(stream) {}
  std::size_t write(std::span<const std::string_view> pieces) override {
    return stream_.write(pieces);
  }
  bool defer() override { return false; }
  void on_flushed(Backlog) override {}

 private:
  ByteStream& stream_;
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
    ASSERT_TRUE(is_ready(listener.get(), POLLIN, kLongTimeout));
    ASSERT_TRUE(is_ready(near.get(), POLLOUT, kLongTimeout));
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
    const auto start = [&context](ByteStream& stream, bool is_server) {
      return std::make_unique<Tls>(context, is_server, [&stream](std::span<char> into) {
        stream.on_readable();
        return stream.read(into);
      });
    };
    const auto advance = [](Tls& tls, ByteStream& stream) {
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
    for (ByteStream* stream : {a.get(), b.get()}) {
      ASSERT_TRUE(stream->has_input());
      ASSERT_EQ(get(*stream, 1), "");
    }
  }

  /// Sleeps as the poller does, so a lost wake-up fails the test.
  static std::string receive(ByteStream& stream, std::size_t size, std::size_t piece = 1 << 20) {
    std::string bytes;
    while (bytes.size() < size) {
      if (!stream.has_input() && stream.arm()) {
        if (!is_ready(stream.fd(), POLLIN, kLongTimeout)) throw std::logic_error("no wake-up");
        stream.on_readable();
      }
      bytes += get(stream, std::min(piece, size - bytes.size()));
    }
    return bytes;
  }

  static void send_all(ByteStream& stream, Outbox& outbox) {
    for (StreamSink sink(stream); !outbox.flush(sink) || !stream.flush();) {
      ASSERT_TRUE(is_ready(stream.fd(), stream.is_socket() ? POLLOUT : POLLIN, kLongTimeout));
      if (!stream.is_socket()) stream.on_readable();
    }
  }

  std::unique_ptr<ByteStream> a;
  std::unique_ptr<ByteStream> b;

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
  EXPECT_TRUE(is_ready(b->fd(), POLLIN, kLongTimeout));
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
    outbox.copy_borrowed(i);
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
    return RecordReader({segment->data() + offset, 8}).take<std::uint64_t>();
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

}  // namespace
}  // namespace oxcart::rpc
