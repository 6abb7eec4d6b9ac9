// Each end of a shared-memory segment, against an honest peer and against one that writes nonsense.
// The address sanitizer does not see into a mapping, so bounds and contents are checked here.

#include "transport/ring.h"

#include <array>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "support.h"
#include "transport/arena.h"
#include "transport/held_blocks.h"

namespace oxcart::fuzz {
namespace {

using rpc::Segment;
using SegmentPtr = std::shared_ptr<Segment>;

constexpr std::size_t kRing = Segment::kRingBytes;
constexpr std::size_t kPrefix = Segment::kPrefixBytes;
constexpr std::size_t kPage = 4096;
constexpr std::size_t kArenaPages = 32;
constexpr int kMostSteps = 100;  // Many short runs find more than a few long ones.

// A slice of an endless stream. Its period is prime, so that a slip by a lap of the ring shows.
std::string_view stream(std::uint64_t position, std::size_t size) {
  constexpr std::size_t kPeriod = 65521;
  static const std::string bytes = [] {
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): runs must repeat.
    std::string all(kPeriod, '\0');
    for (char& byte : all) byte = static_cast<char>(random());
    while (all.size() < kPeriod + 2 * kRing) all += all;
    return all;
  }();
  return std::string_view(bytes).substr(position % kPeriod, size);
}

// Up to a little over the ring's size, and mostly near a multiple of a power of two.
std::size_t take_size(Input& in) {
  const std::uint8_t scale = in.byte();
  return (static_cast<std::size_t>(scale / 16 + 1) << std::min(scale % 16, 14)) - 1 + in.byte();
}

// Any word, but mostly one close enough to `plausible` to get past a first check.
std::uint64_t take_word(Input& in, std::uint64_t plausible) {
  switch (in.byte() % 4) {
    case 0:
      return in.take<std::uint64_t>();
    case 1:
      return plausible - take_size(in);
    case 2:
      return plausible + take_size(in);
    default:
      return plausible + kPrefix * in.take<std::int16_t>();
  }
}

template <typename Step>
void each_step(Input& in, const Step& step) {
  for (int left = kMostSteps; left > 0 && !in.empty(); --left) step(in.byte());
}

std::string_view read_some(rpc::RingReader& reader, std::size_t size) {
  static std::vector<char> buffer(2 * kRing);
  // At the buffer's end, where the sanitizer sees an overrun.
  const std::span<char> into = std::span(buffer).last(size);
  const std::size_t count = reader.read(into);
  require(count <= size, "a read fits its buffer");
  return {into.data(), count};
}

struct Written {
  std::size_t count;
  bool is_short;
};

Written write_some(Input& in, rpc::RingWriter& writer, std::uint64_t position) {
  const std::size_t first = take_size(in);
  const std::size_t second = take_size(in) % (kRing / 2);
  const std::array pieces{stream(position, first), std::string_view(),
                          stream(position + first, second)};
  const std::size_t count = writer.write(pieces);
  require(count <= first + second, "a write takes no more than its pieces");
  return {count, count < first + second};
}

void honest_ring(Input& in, const SegmentPtr& segment) {
  rpc::RingWriter writer(*segment);
  rpc::RingReader reader(*segment);
  std::uint64_t written = 0;
  std::uint64_t read = 0;
  bool asleep = false;
  bool blocked = false;
  each_step(in, [&](std::uint8_t action) {
    if (action % 4 == 0) {
      const Written result = write_some(in, writer, written);
      written += result.count;
      blocked |= result.is_short;
      require(written - read <= kRing, "a writer never laps its reader");
      require(writer.take_wake_request() == std::exchange(asleep, false), "one wake-up a sleep");
    } else if (action % 4 == 1) {
      const std::size_t size = take_size(in);
      const std::string_view bytes = read_some(reader, size);
      require(bytes == stream(read, bytes.size()), "bytes come out as they went in");
      require(bytes.empty() == (size == 0 || read == written), "a read gets what is there");
      read += bytes.size();
    } else if (action % 4 == 2) {
      if (reader.report_room()) blocked = false;
      require(!blocked || read < written, "a drained ring wakes its blocked writer");
    } else {
      require(reader.arm() == (read == written), "a reader sleeps only on an empty ring");
      asleep = true;
    }
    require(reader.has_input() == (read < written), "has_input is right");
  });
}

void reader_against_nonsense(Input& in, const SegmentPtr& segment) {
  rpc::RingReader reader(*segment);
  rpc::SegmentControl& control = segment->control();
  const std::string_view ring(segment->ring(), kRing);
  std::uint64_t read = 0;
  std::uint64_t claimed = 0;  // The furthest write position that was within a ring's length.
  each_step(in, [&](std::uint8_t action) {
    switch (action % 6) {
      case 0:
        control.written = take_word(in, read);
        break;
      case 1:
        control.read = take_word(in, read);
        control.reader_asleep = control.writer_blocked = action / 6;
        break;
      case 2: {
        const std::size_t at = take_word(in, read) % kRing;
        in.take_bytes(action / 6).copy(segment->ring() + at, kRing - at);
        break;
      }
      case 3:
        reader.report_room();
        break;
      case 4:
        require(reader.arm() != reader.has_input(), "a reader sleeps only without input");
        break;
      default:
        if (control.written - read <= kRing) claimed = std::max(claimed, control.written.load());
        const std::string_view bytes = read_some(reader, take_size(in));
        require(bytes == ring.substr(read % kRing, bytes.size()), "a read stays in the ring");
        read += bytes.size();
        require(read <= claimed, "only what the writer claimed is read");
    }
  });
}

void writer_against_nonsense(Input& in, const SegmentPtr& segment) {
  rpc::RingWriter writer(*segment);
  rpc::SegmentControl& control = segment->control();
  const std::string_view ring(segment->ring(), kRing);
  std::uint64_t written = 0;
  std::uint64_t freed = 0;  // The furthest read position that was not ahead of the writer.
  each_step(in, [&](std::uint8_t action) {
    if (action % 4 == 0) {
      control.read = take_word(in, written);
    } else if (action % 4 == 1) {
      control.written = take_word(in, written);
      control.reader_asleep = control.writer_blocked = action / 4;
      writer.take_wake_request();
    } else {
      const std::size_t count = write_some(in, writer, written).count;
      written += count;
      // A read position that is ahead comes true during a write, which may then go round twice.
      const std::size_t kept = std::min(count, kRing);
      const std::string_view sent = stream(written - kept, kept);
      const std::string_view head = ring.substr((written - kept) % kRing, kept);
      require(sent.starts_with(head) && ring.starts_with(sent.substr(head.size())),
              "a write lands at the writer's own position");
      if (control.read <= written) freed = std::max(freed, control.read.load());
      require(written - freed <= kRing, "only what the reader gave up is overwritten");
      require(count == 0 || control.written == written, "a write is published");
    }
  });
}

void require_in_arena(const Segment& segment, std::uint64_t offset, std::uint64_t size) {
  require(offset >= Segment::kArenaOffset + kPrefix && offset % kPrefix == 0 &&
              offset <= segment.size() && size <= segment.size() - offset,
          "a block and its prefix are aligned and in the arena");
}

template <typename T>
void drop_one(Input& in, std::vector<T>& items) {
  if (!items.empty()) items.erase(items.begin() + in.byte() % std::ssize(items));
}

void honest_arena(Input& in, const SegmentPtr& segment) {
  struct Live {
    std::string_view expected;
    const char* data;
    bool is_sent;
    std::shared_ptr<void> owner;  // The received block, or else the placement.
  };
  const auto arena = std::make_shared<rpc::Arena>(segment);
  const auto held = std::make_shared<rpc::HeldBlocks>(segment);
  const bool ends_link = in.byte() == 1;
  std::vector<Live> live;
  const auto require_intact = [&live] {
    for (const auto& [expected, data, is_sent, owner] : live) {
      require(expected == std::string_view(data, expected.size()), "a live block keeps its bytes");
    }
  };
  each_step(in, [&](std::uint8_t action) {
    if (action % 8 < 4) {
      const std::string_view bytes = stream(action, take_size(in));
      const auto placement = arena->place(bytes);
      if (!placement) {
        require(!live.empty() || kPrefix + bytes.size() > kArenaPages * kPage,
                "an empty arena has all its room");
        return;
      }
      require_in_arena(*segment, placement->offset, bytes.size());
      placement->sent = action % 8 != 0;
      live.push_back({bytes, segment->data() + placement->offset, placement->sent, placement});
      if (placement->sent) live.back().owner = held->adopt({bytes.size(), placement->offset}).data;
    } else if (action == 0xff) {
      require(arena->trim() != rpc::Duration::max() || live.empty(),
              "an arena with blocks holds memory");
    } else {
      require_intact();
      drop_one(in, live);
    }
  });
  if (ends_link) {
    std::erase_if(live, [](const Live& block) { return !block.is_sent; });
    held->end_link();
  }
  for (; !live.empty(); live.pop_back()) require_intact();
}

void blocks_against_nonsense(Input& in, const SegmentPtr& segment) {
  const auto held = std::make_shared<rpc::HeldBlocks>(segment);
  std::vector<rpc::Block> blocks;
  bool ended = false;
  each_step(in, [&](std::uint8_t action) {
    if (action == 0xff) {
      held->end_link();
      ended = true;
    } else if (action % 4 == 0) {
      segment->control().released = take_word(in, Segment::kArenaOffset);
    } else if (action % 4 == 1 || ended) {
      drop_one(in, blocks);
    } else {
      rpc::BlockEntry entry;
      entry.arena_offset = take_word(in, action % 4 == 2 ? Segment::kArenaOffset : segment->size());
      entry.size = take_word(in, action / 4 % 2 == 0 ? 0 : segment->size() - entry.arena_offset);
      const rpc::Block& block = blocks.emplace_back(held->adopt(entry));
      require(block.size == entry.size, "a block has the size of its entry");
      require_in_arena(*segment, entry.arena_offset, block.size);
      if (block.size > 0) block.data.get()[0] = block.data.get()[block.size - 1] = 1;
    }
  });
}

void arena_against_nonsense(Input& in, const SegmentPtr& segment) {
  const auto arena = std::make_shared<rpc::Arena>(segment);
  std::map<std::uint64_t, std::uint64_t> live;  // Start to end, of what nobody has given up.
  std::vector<std::shared_ptr<rpc::Placement>> unsent;
  const auto take_page = [&in] { return Segment::kArenaOffset + in.byte() % kArenaPages * kPage; };
  const auto take_link = [&] { return in.byte() % 4 == 0 ? take_word(in, 0) : take_page(); };
  const auto follow_stack = [&] {
    std::uint64_t start = segment->control().released;
    while (live.erase(start) > 0) start = segment->next_released(start);
  };
  each_step(in, [&](std::uint8_t action) {
    if (action == 0xff) {
      follow_stack();
      arena->trim();
    } else if (action % 5 == 0) {
      segment->control().released = take_link();
    } else if (action % 5 == 1) {
      const std::uint64_t start = take_page();
      segment->next_released(start) = take_link();
    } else if (action % 5 == 2) {
      if (unsent.empty()) return;
      live.erase(unsent.back()->offset - kPrefix);
      unsent.pop_back();
    } else {
      const std::size_t size = take_size(in);
      follow_stack();
      const auto placement = arena->place(stream(0, size));
      if (!placement) return;
      require_in_arena(*segment, placement->offset, size);
      const auto [block, is_new] =
          live.emplace(placement->offset - kPrefix, placement->offset + size);
      require(is_new && (block == live.begin() || std::prev(block)->second <= block->first) &&
                  (std::next(block) == live.end() || block->second <= std::next(block)->first),
              "live placements never overlap");
      placement->sent = action % 5 == 3;
      if (!placement->sent) unsent.push_back(placement);
    }
  });
}

// Making a segment costs more than a run, so one is kept, and wiped where its contents steer a run.
const SegmentPtr& wiped_segment() {
  // A peer may offer a size that is no multiple of a page.
  static const SegmentPtr segment = Segment::create(kArenaPages * kPage + 100);
  std::memset(segment->data(), 0, sizeof(rpc::SegmentControl));
  for (std::size_t page = 0; page < kArenaPages; ++page) {
    segment->next_released(Segment::kArenaOffset + page * kPage)
        .store(0, std::memory_order_relaxed);
  }
  return segment;
}

void run(Input in) {
  struct Scene {
    void (*play)(Input&, const SegmentPtr&);
    bool may_refuse;
  };
  constexpr std::array<Scene, 6> kScenes{{{honest_ring, false},
                                          {reader_against_nonsense, true},
                                          {writer_against_nonsense, true},
                                          {honest_arena, false},
                                          {blocks_against_nonsense, true},
                                          {arena_against_nonsense, false}}};
  const Scene& scene = kScenes.at(in.byte() % kScenes.size());
  try {
    scene.play(in, wiped_segment());
  } catch (const rpc::ProtocolError&) {
    require(scene.may_refuse, "only nonsense is refused");
  }
}

}  // namespace
}  // namespace oxcart::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  oxcart::fuzz::run({data, size});
  return 0;
}
