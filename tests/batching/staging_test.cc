// Moving trees to and from a device whose transfers happen as late as they may.

#include "oxcart/batching/staging.h"

#include <future>

#include "fake_accelerator.h"
#include "oxcart/batching/batcher.h"
#include "oxcart/tree/torch_bridge.h"
#include "ragged/padded_node.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;

Tree all(std::int64_t value, c10::IntArrayRef sizes = {4}) {
  return tensor(counting(sizes).fill_(value));
}

Device device_of(const Tree& tree, std::size_t leaf = 0) {
  return std::get<Array>(tree.leaves.at(leaf)).device;
}

class Staging : public testing::Test {
 public:
  BatcherOptions on_device(std::int64_t size, int index = 1) const {
    BatcherOptions options;
    options.size = size;
    options.device = gpu(index);
    options.accelerator = fake;
    return options;
  }

  std::shared_ptr<FakeAccelerator> fake = std::make_shared<FakeAccelerator>();
};

TEST_F(Staging, APinnedBufferIsReusedOnlyAfterItsUpload) {
  Uploader uploader(fake, gpu(0));
  const Transfer ones = uploader.start(all(1));
  const Transfer twos = uploader.start(all(2));
  EXPECT_FALSE(ones.events.at(0)->has_passed());
  EXPECT_TRUE(same(download(uploader.receive(ones), *fake), all(1)));
  EXPECT_TRUE(same(download(uploader.receive(twos), *fake), all(2)));
  for (std::int64_t i = 0; i < 50; ++i) {
    ASSERT_TRUE(same(download(uploader.receive(uploader.start(all(i))), *fake), all(i)));
  }
  EXPECT_LE(fake->counts().pinned_blocks, 3);
}

TEST_F(Staging, ReceivingHoldsTheConsumersStreamAndNotItsThread) {
  Uploader uploader(fake, gpu(0));
  const Transfer transfer = uploader.start(tensor(counting({3, 2}).t()));
  const Tree result = std::async(std::launch::async, [&] {
                        const Tree tree = uploader.receive(transfer);
                        EXPECT_FALSE(transfer.events.at(0)->has_passed());
                        return download(leaf(fake->negate(std::get<Array>(tree.leaves[0]))), *fake);
                      }).get();
  EXPECT_TRUE(same(result, tensor(counting({3, 2}).t().neg())));
  EXPECT_EQ(fake->counts().uses, 1);
}

TEST_F(Staging, AnUploaderWaitsForItsUploadsBeforeItFreesTheirMemory) {
  const Transfer transfer = Uploader(fake, gpu(0)).start(all(1));
  EXPECT_TRUE(transfer.events.at(0)->has_passed());
  EXPECT_TRUE(same(download(transfer.tree, *fake), all(1)));
}

TEST_F(Staging, ADownloadOwnsItsHostArraysToo) {
  Uploader uploader(fake, gpu(0));
  const at::Tensor host = counting({3});
  Transfer transfer =
      start_download(list({uploader.receive(uploader.start(all(1))), tensor(host)}), *fake);
  host.zero_();
  EXPECT_FALSE(transfer.events.at(0)->has_passed());
  EXPECT_TRUE(same(finish_download(std::move(transfer)), list({all(1), tensor(counting({3}))})));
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
    EXPECT_TRUE(
        same(download(batch, *fake), list({all(value, {value < 3 ? 2 : 1, 4}), text("kept")})));
  }
}

TEST_F(Staging, APaddedBatchKeepsItsSizesOnTheHost) {
  BatcherOptions options = on_device(2);
  options.pad[""].value = -1;
  Batcher batcher(options);
  options.device = kCpu;
  Batcher on_host(options);
  for (const std::int64_t size : {3, 1}) {
    batcher.stack(tensor(counting({size})));
    on_host.stack(tensor(counting({size})));
  }
  const Tree batch = batcher.get().value();
  EXPECT_EQ(device_of(batch, kPaddedData), gpu(1));
  EXPECT_TRUE(device_of(batch, kPaddedSizes).is_cpu());
  EXPECT_EQ(fake->counts().uploads, 2);
  EXPECT_TRUE(same(download(batch, *fake), on_host.get().value()));
}

TEST_F(Staging, ABatcherReportsAMissingOrFailingDevice) {
  EXPECT_THAT(thrown<std::invalid_argument>([&] { return Batcher(on_device(1, 2)).size(); }),
              HasSubstr("cuda:2"));
  EXPECT_THAT(thrown<std::invalid_argument>([] { Accelerator::of_torch()->open(gpu(100)); }),
              HasSubstr("cuda:100"));
  Batcher batcher(on_device(1));
  fake->fail_uploads(true);
  EXPECT_THAT(thrown<std::runtime_error>([&] { batcher.stack(all(1)); }), HasSubstr("memory"));
  fake->fail_uploads(false);
  batcher.stack(all(2));
  EXPECT_TRUE(same(download(batcher.get().value(), *fake), all(2, {1, 4})));
}

}  // namespace
}  // namespace oxcart::test
