// The libtorch accelerator, with the CPU in the place of a GPU.

#include "../../libtorch/batching/accelerator.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <future>
#include <string>
#include <vector>

#include "../batching/trees.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/staging.h"

namespace oxcart::test {
namespace {

constexpr ArrayDevice kFirstGpu{ArrayDeviceType::kCuda, 0};

// Streams and events for the device cpu:0, which it logs. A thread starts on another device.
class LoggedStreams final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return {c10::kCPU, current_index}; }
  void setDevice(c10::Device device) const override { current_index = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCPU, std::exchange(current_index, device.index())};
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, 7);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = &log;
    note("record on " + std::to_string(stream.id()));
  }
  void block(void* /*event*/, const c10::Stream& stream) const override {
    note("hold " + std::to_string(stream.id()));
  }
  bool queryEvent(void* /*event*/) const override {
    note("query");
    return true;
  }
  void synchronizeEvent(void* /*event*/) const override { note("wait"); }
  void destroyEvent(void* /*event*/, c10::DeviceIndex /*index*/) const noexcept override {
    note("destroy");
  }
  void recordDataPtrOnStream(const c10::DataPtr& /*data*/, const c10::Stream& on) const override {
    log.push_back("use on " + std::to_string(on.id()));
  }

  mutable std::vector<std::string> log;

 private:
  void note(const std::string& action) const {
    log.push_back(current_index == 0 ? action : action + ", with a stray context");
  }

  static inline thread_local c10::DeviceIndex current_index = -1;
  static inline thread_local c10::StreamId current_stream = 0;
};

class TorchAccelerator : public testing::Test {
 public:
  TorchAccelerator() { c10::impl::DeviceGuardImplRegistrar(c10::kCPU, &streams); }
  ~TorchAccelerator() override {
    c10::impl::DeviceGuardImplRegistrar(c10::kCPU, torchs_own_);
    Accelerator::install(installed_);
  }

  LoggedStreams streams;

 private:
  const c10::impl::DeviceGuardImplInterface* torchs_own_ = c10::impl::getDeviceGuardImpl(c10::kCPU);
  std::unique_ptr<Accelerator> accelerator_ = make_torch_accelerator(c10::kCPU);
  Accelerator* installed_ = Accelerator::install(accelerator_.get());
};

TEST(InstalledAccelerator, NamesADeviceThatIsNotThere) {
  EXPECT_THAT(thrown<std::invalid_argument>([] { Uploader({ArrayDeviceType::kCuda, 100}); }),
              testing::HasSubstr("cuda:100: torch finds"));
}

TEST_F(TorchAccelerator, UploadsOnASideStreamAndDownloadsOnTheCurrentOne) {
  const Tree tree = list({leaf(transposed(counting_array({3, 2}))), leaf(counting_array({0}))});
  Uploader uploader(kFirstGpu);
  const Transfer upload = uploader.start(tree);
  const Transfer back = start_download(uploader.receive(upload));
  EXPECT_EQ(array_at(upload.tree).device, kFirstGpu);
  EXPECT_TRUE(same(finish_download(back), tree));
  EXPECT_THAT(streams.log,
              testing::ElementsAre("record on 7", "hold 0", "use on 0", "record on 0", "wait"));
}

TEST_F(TorchAccelerator, ANewThreadTouchesAnEventOnlyOnItsDevice) {
  std::async(std::launch::async, [event = Accelerator::get().record(kFirstGpu)]() mutable {
    EXPECT_TRUE(event->has_passed());
    event->hold_current_stream();
    event->wait();
    event.reset();
  }).get();
  EXPECT_THAT(streams.log,
              testing::ElementsAre("record on 0", "query", "hold 0", "wait", "destroy"));
}

TEST_F(TorchAccelerator, OperatorsCopyAndFillAsTheHostDoes) {
  constexpr std::array kTypes{ElementType::kUInt8, ElementType::kFloat16, ElementType::kFloat32,
                              ElementType::kInt64, ElementType::kComplex128};
  for (unsigned seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const Shape sizes{between(random, 1, 5), between(random, 1, 700)};
    const Array source = random_array(random, sizes, kTypes.at(seed % kTypes.size()));
    const Array element = random_array(random, {}, source.dtype.scalar);
    Pattern pattern{};
    for (std::int64_t i = 0; i < std::ssize(pattern); ++i) {
      pattern[i] = static_cast<char>(~element.data[i % element.dtype.itemsize]);
    }
    const auto padded_on = [&](ArrayDevice device) {
      Array item = source;
      item.device = device;  // Its memory is the host's in any case.
      const Array padded = Array::empty(item.kind, item.dtype, {sizes[0], sizes[1] + 3}, device);
      const Array rest = padded.narrow(1, sizes[1], 3);
      CopyPlan plan;
      plan.add(padded.narrow(1, 0, sizes[1]), item);
      plan.fill({rest.data, rest.strides, rest.sizes, item.dtype.itemsize, device}, pattern);
      plan.run();
      return leaf(padded.to(kCpu));
    };
    // With no index, since torch does not fill a tensor on cpu:0.
    ASSERT_TRUE(same(padded_on(ArrayDeviceType::kCuda), padded_on(kCpu))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace oxcart::test
