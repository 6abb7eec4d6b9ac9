// Moving trees to and from a device whose transfers happen as late as they may.

#include "oxcart/batching/staging.h"

#include <future>
#include <list>

#include "fake_accelerator.h"
#include "oxcart/batching/batcher.h"
#include "ragged/padded_node.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;

Tree all(std::int64_t value, ShapeView sizes = {4}) {
  return leaf(Array::of(std::vector(element_count(sizes), value), sizes));
}

ArrayDevice device_of(const Tree& tree, std::size_t leaf = 0) {
  return std::get<Array>(tree.leaves.at(leaf)).device;
}

class Staging : public testing::Test {
 public:
  static BatcherOptions on_device(std::int64_t size, int index = 1) {
    BatcherOptions options;
    options.size = size;
    options.device = gpu(index);
    return options;
  }

  InstalledFake fake;
};

TEST_F(Staging, APinnedBufferIsReusedOnlyAfterItsUpload) {
  Uploader uploader(gpu(0));
  const Transfer ones = uploader.start(all(1));
  const Transfer twos = uploader.start(all(2));
  EXPECT_FALSE(ones.events.at(0)->has_passed());
  EXPECT_TRUE(same(download(uploader.receive(ones)), all(1)));
  EXPECT_TRUE(same(download(uploader.receive(twos)), all(2)));
  for (std::int64_t i = 0; i < 50; ++i) {
    ASSERT_TRUE(same(download(uploader.receive(uploader.start(all(i)))), all(i)));
  }
  EXPECT_LE(fake->counts().pinned_blocks, 3);
}

TEST_F(Staging, ReceivingHoldsTheConsumersStreamAndNotItsThread) {
  Uploader uploader(gpu(0));
  const Transfer transfer = uploader.start(leaf(transposed(counting_array({3, 2}))));
  const Tree result = std::async(std::launch::async, [&] {
                        const Tree tree = uploader.receive(transfer);
                        EXPECT_FALSE(transfer.events.at(0)->has_passed());
                        return download(leaf(fake->negate(std::get<Array>(tree.leaves[0]))));
                      }).get();
  EXPECT_TRUE(same(result, leaf(Array::of<std::int64_t>({0, -2, -4, -1, -3, -5}, {2, 3}))));
  EXPECT_EQ(fake->counts().uses, 1);
}

TEST_F(Staging, AnUploaderWaitsForItsUploadsBeforeItFreesTheirMemory) {
  const Transfer transfer = Uploader(gpu(0)).start(all(1));
  EXPECT_TRUE(transfer.events.at(0)->has_passed());
  EXPECT_TRUE(same(download(transfer.tree), all(1)));
}

TEST_F(Staging, ADownloadOwnsItsHostArraysToo) {
  Uploader uploader(gpu(0));
  Array host = counting_array({3});
  Transfer transfer = start_download(list({uploader.receive(uploader.start(all(1))), leaf(host)}));
  std::ranges::fill(host.elements<std::int64_t>(), 0);
  EXPECT_FALSE(transfer.events.at(0)->has_passed());
  EXPECT_TRUE(
      same(finish_download(std::move(transfer)), list({all(1), leaf(counting_array({3}))})));
}

TEST_F(Staging, ABatcherAssemblesInPinnedMemoryAndUploadsEachBatchOnce) {
  Batcher batcher(on_device(2));
  for (const std::int64_t value : {1, 1, 2, 2}) batcher.stack(list({all(value), text("kept")}));
  EXPECT_EQ(fake->counts().pinned_allocations, 2);
  batcher.stack(list({all(3), text("kept")}));
  batcher.flush();
  batcher.close();
  EXPECT_EQ(fake->counts().uploads, 3);
  for (const std::int64_t value : {1, 2, 3}) {
    const Tree batch = batcher.get().value();
    EXPECT_EQ(device_of(batch), gpu(1));
    EXPECT_TRUE(same(download(batch), list({all(value, {value < 3 ? 2 : 1, 4}), text("kept")})));
  }
}

TEST_F(Staging, APaddedBatchKeepsItsSizesOnTheHost) {
  BatcherOptions options = on_device(2);
  options.pad[""].value = -1;
  Batcher batcher(options);
  options.device = kCpu;
  Batcher on_host(options);
  for (const std::int64_t size : {3, 1}) {
    batcher.stack(leaf(counting_array({size})));
    on_host.stack(leaf(counting_array({size})));
  }
  const Tree batch = batcher.get().value();
  EXPECT_EQ(device_of(batch, kPaddedData), gpu(1));
  EXPECT_TRUE(device_of(batch, kPaddedSizes).is_cpu());
  EXPECT_EQ(device_of(batch, kPaddedData + 1), gpu(1));
  EXPECT_EQ(fake->counts().uploads, 1);
  EXPECT_TRUE(same(download(batch), on_host.get().value()));
}

TEST_F(Staging, ABatcherReportsAMissingOrFailingDevice) {
  EXPECT_THAT(thrown<std::invalid_argument>([&] { return Batcher(on_device(1, 2)).size(); }),
              HasSubstr("cuda:2"));
  Batcher batcher(on_device(1));
  fake->fail_uploads(true);
  EXPECT_THAT(thrown<std::runtime_error>([&] { batcher.stack(all(1)); }), HasSubstr("memory"));
  fake->fail_uploads(false);
  batcher.stack(all(2));
  EXPECT_TRUE(same(download(batcher.get().value()), all(2, {1, 4})));
}

TEST_F(Staging, ABatcherHoldsNoLockWhileItCallsTheAccelerator) {
  const Tree item = leaf(counting_array({4}).to(gpu(0)));
  for (const ArrayDevice device : {gpu(1), kCpu}) {
    Batcher batcher({.size = 2, .device = device});
    std::list<std::future<std::size_t>> looks;  // They outlast a lock that would block them.
    fake->on_each_call([&] {
      looks.push_back(std::async(std::launch::async, [&] { return batcher.size(); }));
      EXPECT_EQ(looks.back().wait_for(std::chrono::seconds(20)), std::future_status::ready);
    });
    for (int i = 0; i < 3; ++i) batcher.stack(item);
    batcher.flush();
    batcher.stack(item);
    batcher.close();
    fake->on_each_call([] {});
    EXPECT_EQ(batcher.size(), 3U);
    EXPECT_FALSE(looks.empty());
  }
}

TEST_F(Staging, ASignalHandlerMayCloseABatcherButNotAddToIt) {
  Batcher batcher(on_device(2));
  fake->on_each_call([&] {
    EXPECT_THAT(thrown<BatchError>([&] { batcher.stack(all(9)); }), HasSubstr("interrupted"));
    batcher.close();
  });
  batcher.stack(all(1));
  fake->on_each_call([] {});
  EXPECT_TRUE(same(download(batcher.get().value()), all(1, {1, 4})));
  EXPECT_TRUE(batcher.exhausted());
}

TEST_F(Staging, ThreadsTakeTurnsToWriteToABatcher) {
  BatcherOptions options = on_device(3);
  options.capacity = 2;
  Batcher batcher(options);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (std::int64_t value = 1; value <= 4; ++value) {
    threads.emplace_back([&batcher, value] {
      for (int i = 0; i < 30; ++i) batcher.stack(all(value, {1}));
    });
  }
  std::int64_t total = 0;
  for (int i = 0; i < 40; ++i) {
    const Tree batch = download(batcher.get().value());
    for (const std::int64_t value : array_at(batch).to_vector<std::int64_t>()) total += value;
    EXPECT_LE(batcher.size(), 2U);
  }
  EXPECT_EQ(total, 30 * (1 + 2 + 3 + 4));
}

TEST_F(Staging, IndicesStayOnTheHostToBeValidated) {
  const Array part = counting_array({2});
  const Tree tree = list({leaf(Composite{CompositeKind::kCsr, false, {1, 2}, {part, part, part}}),
                          leaf(Composite{CompositeKind::kJagged, false, {1}, {part, part}}),
                          leaf(Composite{CompositeKind::kNested, false, {}, {part, part}})});
  Uploader uploader(gpu(1));
  const Tree uploaded = uploader.receive(uploader.start(tree));
  std::vector<ArrayDevice> devices;
  for (const Leaf& composite : uploaded.leaves) {
    for (const Array& array : std::get<Composite>(composite).parts) devices.push_back(array.device);
  }
  EXPECT_THAT(devices, testing::ElementsAre(kCpu, kCpu, gpu(1), gpu(1), kCpu, gpu(1), gpu(1)));
  EXPECT_TRUE(same(download(uploaded), tree));
}

TEST_F(Staging, AGpuIsAnErrorWithNoAccelerator) {
  Accelerator::install(nullptr);
  EXPECT_THAT(thrown<std::invalid_argument>([] { return Batcher(on_device(1)).size(); }),
              HasSubstr("oxcart::oxcart"));
  EXPECT_THAT(thrown<std::invalid_argument>([] { counting_array({1}).to(gpu(0)); }),
              HasSubstr("oxcart::oxcart"));
}

TEST_F(Staging, AnArrayIsCopiedToWithinAndFromADevice) {
  const Array host = counting_array({3, 2});
  const Array uploaded = host.to(ArrayDeviceType::kCuda);
  EXPECT_EQ(uploaded.device, gpu(0));
  const Array moved = transposed(uploaded).to(gpu(1));
  EXPECT_EQ(fake->counts().runs, 1);
  EXPECT_TRUE(same(leaf(moved.clone().to(kCpu)), leaf(transposed(host))));
  EXPECT_TRUE(same(download(leaf(transposed(moved))), leaf(host)));
}

TEST_F(Staging, ATreeTakesOneCallEachWayAndThenNoNewPinnedMemory) {
  Uploader uploader(gpu(0));
  const Tree tree = list({all(1), all(2, {0}), all(3, {100, 100})});
  EXPECT_TRUE(same(download(uploader.receive(uploader.start(tree))), tree));
  const FakeAccelerator::Counts counts = fake->counts();
  EXPECT_EQ(std::tuple(counts.uploads, counts.uses, counts.downloads), std::tuple(1, 1, 1));
  uploader.start(tree);
  EXPECT_EQ(fake->counts().pinned_allocations, counts.pinned_allocations);
}

TEST_F(Staging, ABatcherJoinsItemsOfAnyDeviceAndThread) {
  Batcher batcher(on_device(3));
  const auto add_from = [&](ArrayDevice device, std::int64_t start) {
    batcher.stack(leaf(counting_array({4}, start).to(device)));
  };
  add_from(gpu(1), 0);
  std::jthread(add_from, gpu(0), 4).join();
  add_from(kCpu, 8);
  const Tree batch =
      std::async(std::launch::async, [&] { return download(batcher.get().value()); }).get();
  EXPECT_TRUE(same(batch, leaf(counting_array({3, 4}))));
  EXPECT_EQ(fake->counts().uploads, 0);
}

}  // namespace
}  // namespace oxcart::test
