// The CUDA kernel's own logic, run on the CPU over a launch's whole grid.

#include <sys/mman.h>

#include <set>

#include "device/copy_table.h"
#include "fake_accelerator.h"
#include "oxcart/batching/device_copies.h"
#include "ragged/slots.h"
#include "trees.h"

namespace oxcart::test {
namespace {

constexpr char kUntouched = 0x5a;
constexpr std::int64_t kGuard = 64;
constexpr std::int64_t kPast32Bits = (1LL << 32) + 48;

class Launch {
 public:
  explicit Launch(const CopyPlan& plan) : table(plan.copies()), bytes_(table.nbytes() / 16 + 1) {
    table.write(bytes_.data());
  }

  void run_thread(std::int64_t blocks, std::int64_t block, int thread) const {
    grid::run_thread(bytes_.data(), table.size(), blocks, block, thread);
  }

  void run(std::int64_t max_blocks = grid::kMaxBlocks) const {
    const std::int64_t blocks = std::min(grid::blocks_for(table.size()), max_blocks);
    for (std::int64_t block = 0; block < blocks; ++block) {
      for (int thread = 0; thread < grid::kThreadsPerBlock; ++thread) {
        run_thread(blocks, block, thread);
      }
    }
  }

  const CopyTable table;

 private:
  std::vector<grid::WideWord> bytes_;
};

void run_as_torch_would(const std::vector<OperatorStep>& steps) {
  for (const auto& [target, source, value] : steps) {
    Array repeated =
        Array::over(target.kind, target.dtype, target.sizes, reinterpret_cast<const char*>(&value));
    std::ranges::fill(repeated.strides, 0);
    CopyPlan plan;
    plan.add(target, source.value_or(repeated));
    plan.run();
  }
}

// Hands out arrays with guard bytes around them, and runs plans that write to those.
class CopyGrid : public testing::Test {
 public:
  // It starts `skew` bytes past an aligned address.
  Array target(const DType& dtype, ShapeView sizes, std::int64_t skew = 0) {
    const std::size_t start = (memory.size() + kGuard) / kGuard * kGuard + skew;
    const std::size_t end = start + checked_nbytes(sizes, dtype.itemsize) + kGuard;
    if (end > memory.capacity()) throw std::length_error("the test's memory is too small");
    memory.resize(end, kUntouched);
    return Array::over(ArrayKind::kTensor, dtype, sizes, &memory[start]);
  }

  // Random bytes, under random strides for every other call.
  Array source(ElementType type, ShapeView sizes) {
    Array array = random_array(random, sizes, type);
    if (random() % 2 == 0) array = array.clone();
    std::generate_n(array.buffer.data(), array.buffer.size(),
                    [this] { return static_cast<char>(random()); });
    return sources.emplace_back(array);
  }

  Pattern pattern(std::int64_t itemsize) {
    Pattern bytes{};
    for (std::int64_t i = 0; i < std::ssize(bytes); ++i) {
      bytes[i] = i < itemsize ? static_cast<char>(random()) : bytes[i - itemsize];
    }
    return bytes;
  }

  // One of the dims is long enough, at times, for many tiles.
  Shape shape(std::int64_t rank) {
    Shape sizes(rank);
    for (std::int64_t& size : sizes) size = between(random, 1, 4);
    sizes[between(random, 0, rank - 1)] = between(random, 0, random() % 3 == 0 ? 5000 / rank : 40);
    return sizes;
  }

  template <typename MakePlan>
  void compare_with_the_host(unsigned seeds, const MakePlan& make_plan) {
    constexpr std::array kTypes{ElementType::kUInt8, ElementType::kFloat16, ElementType::kFloat32,
                                ElementType::kInt64, ElementType::kComplex128};
    for (unsigned seed = 0; seed < seeds && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      random.seed(seed);
      memory.clear();
      sources.clear();
      CopyPlan plan;
      make_plan(plan, DType::of(kTypes.at(seed % kTypes.size())));
      const Launch launch(plan);
      for (const grid::Copy& copy : launch.table.copies()) check_alignment(copy, launch.table);
      const auto whole_grid = written_by([&] { launch.run(); });
      const auto few_blocks = written_by([&] { launch.run(1 + seed % 2); });
      const auto operators =
          written_by([&] { run_as_torch_would(operator_steps(plan.copies(), kCpu)); });
      const auto host = written_by([&] { plan.run(); });
      EXPECT_TRUE(whole_grid == host);
      EXPECT_TRUE(few_blocks == host);
      EXPECT_TRUE(operators == host);
    }
  }

  std::mt19937 random{0};  // NOLINT(bugprone-random-generator-seed)
  std::vector<char> memory;
  std::vector<Array> sources;
  std::set<int> widths;

 private:
  void SetUp() override { memory.reserve(64 << 20); }

  template <typename Run>
  std::vector<char> written_by(const Run& run) {
    std::ranges::fill(memory, kUntouched);
    run();
    return memory;
  }

  // The CPU forgives a misaligned word, and a GPU does not.
  void check_alignment(const grid::Copy& copy, const CopyTable& table) {
    widths.insert(copy.word_bytes);
    std::int64_t bits =
        reinterpret_cast<std::intptr_t>(copy.target) | reinterpret_cast<std::intptr_t>(copy.source);
    for (const grid::Dim& dim : table.dims().subspan(copy.first_dim, copy.dim_count)) {
      bits |= dim.target_stride | dim.source_stride;
    }
    EXPECT_EQ(bits % copy.word_bytes, 0);
  }
};

TEST_F(CopyGrid, RunsOfBytesAtEveryAlignment) {
  const DType bytes = DType::of(ElementType::kUInt8);
  compare_with_the_host(40, [&](CopyPlan& plan, const DType& element) {
    for (std::int64_t skew = 0; skew < 16; ++skew) {
      const std::int64_t size = between(random, 1, 9000);
      const Array from = sources.emplace_back(source(ElementType::kUInt8, {size + 16}).clone());
      plan.add(target(bytes, {size}, skew),
               from.narrow(0, random() % 2 == 0 ? skew : between(random, 0, 15), size));
      const Array filled = target(element, {size / 4}, skew * element.itemsize);
      plan.fill({filled.data, filled.strides, filled.sizes, element.itemsize, kCpu},
                pattern(element.itemsize));
    }
  });
  EXPECT_THAT(widths, testing::ElementsAre(1, 2, 4, 8, 16));
}

TEST_F(CopyGrid, StackAndCatOfStridedAndBroadcastItems) {
  compare_with_the_host(150, [&](CopyPlan& plan, const DType& dtype) {
    const Shape sizes = shape(between(random, 1, 4));
    const std::int64_t dim = between(random, 0, std::ssize(sizes) - 1);
    const Array batch = target(dtype, sizes, between(random, 0, 3) * dtype.itemsize);
    for (std::int64_t row = 0; row < sizes[dim];) {
      const std::int64_t rows = between(random, 1, sizes[dim] - row);
      const Array part = rows == 1 ? batch.select(dim, row) : batch.narrow(dim, row, rows);
      plan.add(part, source(dtype.scalar, part.sizes));
      row += rows;
    }
  });
  EXPECT_THAT(widths, testing::ElementsAre(1, 2, 4, 8, 16));
}

TEST_F(CopyGrid, PadMaskAndUnpad) {
  compare_with_the_host(150, [&](CopyPlan& plan, const DType& dtype) {
    const std::int64_t rank = between(random, 1, 3);
    Pad pad{.side = random() % 2 == 0 ? Side::kLeft : Side::kRight};
    pad.dims =
        random() % 2 == 0 ? std::nullopt : std::optional(Shape{between(random, 0, rank - 1)});
    std::vector<Shape> items(between(random, 1, 5), shape(rank));
    for (Shape& item : items) {
      for (const std::int64_t dim : pad.dims_for(rank)) item[dim] -= between(random, 0, item[dim]);
    }
    const std::vector<ShapeView> shapes(items.begin(), items.end());
    const RaggedLayout layout = RaggedLayout::fitting(shapes, rank, pad, between(random, 0, rank));

    const Array padded = target(dtype, layout.shape);
    const Slots slots(padded, layout.form);
    for (std::int64_t row = 0; row < layout.rows(); ++row) {
      slots.put(row, source(dtype.scalar, items[row]), pattern(dtype.itemsize), plan);
    }
    plan_mask(target(DType::of(ElementType::kBool), layout.mask_shape(layout.form.mask_rank())),
              layout, plan);
    const Packing packing = pad.dims ? Packing::kJoined : Packing::kFlat;
    plan_unpad(target(dtype, layout.packed_shape(packing)), packing,
               source(dtype.scalar, layout.shape), layout, plan);
  });
}

TEST_F(CopyGrid, NeighbouringLanesTouchNeighbouringWideWords) {
  const DType bytes = DType::of(ElementType::kUInt8);
  const Array ones = Array::of(std::vector<std::uint8_t>(2 * 8192, 1), {2, 8192});
  // Rows with gaps between them, and one run with odd ends, whose first tile is its head.
  for (const bool has_odd_ends : {false, true}) {
    const Array from =
        has_odd_ends ? ones.select(0, 0).narrow(0, 3, 8000) : ones.narrow(1, 0, 4096);
    const Array to = target(bytes, from.sizes, has_odd_ends ? 3 : 0);
    CopyPlan plan;
    plan.add(to, from);
    const Launch launch(plan);
    for (int lane = 0; lane < grid::kLanes; ++lane) {
      std::ranges::fill(memory, kUntouched);
      launch.run_thread(1, 0, (has_odd_ends ? grid::kLanes : 0) + lane);
      std::string expected(to.nbytes(), kUntouched);
      for (int word = lane; word < grid::tile_words(16); word += grid::kLanes) {
        expected.replace((has_odd_ends ? 13 : 0) + word * 16, 16, 16, 1);
      }
      ASSERT_TRUE(contents_of(to) == expected) << "lane " << lane;
    }
  }
}

TEST(CopyGridOffsets, IndicesPast32BitsAreLocated) {
  const std::array<grid::Dim, 2> dims{{{kPast32Bits, 16, -8}, {5, 1LL << 40, 0}}};
  grid::Copy copy{};
  copy.words_per_run = 3;
  copy.dim_count = 2;
  copy.word_bytes = 4;
  for (const std::int64_t inner : {std::int64_t{7}, kPast32Bits / 3, kPast32Bits - 1}) {
    for (const std::int64_t outer : {0, 4}) {
      const grid::Offsets at = locate(copy, dims.data(), (outer * kPast32Bits + inner) * 3 + 2);
      EXPECT_EQ(at.target, 8 + inner * 16 + (outer << 40));
      EXPECT_EQ(at.source, 8 - inner * 8);
    }
  }
}

// Only the pages that it touches exist.
TEST(CopyGridOffsets, WordsAndStridesPast32BitsAreWritten) {
  constexpr std::int64_t kBytes = 2 * kPast32Bits + 4096;
  void* const mapped = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(mapped, MAP_FAILED);
  const std::shared_ptr<void> owner(mapped, [](void* data) { munmap(data, kBytes); });
  char* const low = static_cast<char*>(mapped);
  char* const high = low + kPast32Bits + 1;  // Out of step with `low`, so words are bytes.

  std::ranges::copy(std::string_view("last"), low + kPast32Bits - 4);
  CopyPlan run;
  run.add({high, {1}, {kPast32Bits}, 1, kCpu}, low, {1});
  const Launch launch(run);
  ASSERT_EQ(launch.table.copies().front().words, kPast32Bits);
  const std::int64_t tile = launch.table.size().tiles - 1;
  const std::int64_t blocks = grid::blocks_for(launch.table.size());
  ASSERT_EQ(blocks, grid::kMaxBlocks);
  for (int thread = 0; thread < grid::kThreadsPerBlock; ++thread) {
    launch.run_thread(blocks, tile / grid::kWarpsPerBlock % blocks, thread);
  }
  EXPECT_STREQ(high + kPast32Bits - 4, "last");

  CopyPlan rows;
  rows.add({low + 64, {kPast32Bits, 1}, {3, 2}, 1, kCpu}, "abcdef", {2, 1});
  Launch(rows).run();
  EXPECT_STREQ(low + 64 + kPast32Bits, "cd");
  EXPECT_STREQ(low + 64 + 2 * kPast32Bits, "ef");
}

// Runs each launch at once, on the CPU.
class HostLauncher final : public KernelLauncher {
 public:
  const char* load(int device) const override {
    ++loads;
    return device == 0 ? "no kernel image is available" : nullptr;
  }
  bool is_capturing(int /*device*/, void* /*stream*/) const override { return captures; }
  const char* launch(const grid::SmallTable& table, grid::TableSize size, int device,
                     void* stream) const override {
    return launch(table.bytes, size, device, stream);
  }
  const char* launch(const void* table, grid::TableSize size, int device,
                     void* stream) const override {
    launches.emplace_back(device, stream);
    for (int thread = 0; thread < grid::kThreadsPerBlock && error == nullptr; ++thread) {
      grid::run_thread(table, size, 1, 0, thread);
    }
    return error;
  }

  bool captures = false;
  const char* error = nullptr;
  mutable int loads = 0;
  mutable std::vector<std::pair<int, void*>> launches;
};

class KernelLaunch : public testing::Test {
 public:
  // Copies so many elements, each as a piece of its own, and returns whether they arrived.
  bool copies(std::int64_t pieces) {
    const Array from = counting_array({pieces}, 1);
    const Array to = Array::zeros<std::int64_t>({pieces});
    CopyPlan plan;
    for (std::int64_t i = 0; i < pieces; ++i) plan.add(to.narrow(0, i, 1), from.narrow(0, i, 1));
    kernel.run(plan.copies(), gpu(1), this, [this](const Array& table) {
      ++uploads;
      return table.clone().buffer;
    });
    return contents_of(to) == contents_of(from);
  }

  HostLauncher launcher;
  CopyKernel kernel{&launcher};
  int uploads = 0;
};

TEST_F(KernelLaunch, APlanIsOneLaunchAndOnlyALongOneIsUploaded) {
  EXPECT_TRUE(copies(62));
  EXPECT_EQ(uploads, 0);
  EXPECT_TRUE(copies(63));
  EXPECT_EQ(uploads, 1);
  EXPECT_THAT(launcher.launches,
              testing::ElementsAre(testing::Pair(1, this), testing::Pair(1, this)));
}

TEST_F(KernelLaunch, OnlyAShortPlanCanBeCaptured) {
  launcher.captures = true;
  EXPECT_TRUE(copies(62));
  EXPECT_THAT(thrown<std::runtime_error>([&] { copies(63); }), testing::HasSubstr("CUDA graph"));
}

TEST_F(KernelLaunch, AFailedLaunchIsAnError) {
  launcher.error = "an illegal access";
  EXPECT_THAT(thrown<std::runtime_error>([&] { copies(1); }), testing::HasSubstr("illegal access"));
}

TEST_F(KernelLaunch, EachDeviceIsAskedOnceWhetherItRunsTheKernel) {
  for (int i = 0; i < 2; ++i) {
    EXPECT_STREQ(kernel.why_unusable(gpu(0)), "no kernel image is available");
    EXPECT_STREQ(kernel.why_unusable(gpu(1)), nullptr);
  }
  EXPECT_EQ(launcher.loads, 2);
  EXPECT_THAT(CopyKernel(nullptr).why_unusable(gpu(1)), testing::HasSubstr("without nvcc"));
}

}  // namespace
}  // namespace oxcart::test
