#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include <map>
#include <mutex>
#include <stdexcept>

#include "oxcart/batching/detail/accelerator.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

c10::impl::VirtualGuardImpl runtime() { return {c10::kCUDA}; }

class TorchEvent final : public Event {
 public:
  explicit TorchEvent(c10::Stream stream) : device_(stream.device()), event_(c10::kCUDA) {
    event_.record(stream);
  }

  bool has_passed() const override { return event_.query(); }
  void wait() const override { event_.synchronize(); }
  void hold_current_stream() const override { event_.block(runtime().getStream(device_)); }

 private:
  c10::Device device_;
  c10::Event event_;
};

class TorchAccelerator final : public Accelerator {
 public:
  Device open(Device device) override {
    const int count = at::hasCUDA() ? runtime().deviceCount() : 0;
    if (count == 0 || device.index() >= count) {
      throw std::invalid_argument(fmt::format(
          "cannot use the device {}: torch finds {} CUDA devices", device.str(), count));
    }
    at::globalContext().lazyInitDevice(c10::kCUDA);
    return device.has_index() ? device : Device(runtime().getDevice());
  }

  void make_current(Device device) override { runtime().setDevice(torch_device(device)); }

  Buffer allocate_pinned(std::size_t nbytes) override {
    const auto options = at::TensorOptions(c10::kByte).pinned_memory(true);
    return buffer_of(at::empty({static_cast<std::int64_t>(nbytes)}, options).storage());
  }

  bool is_pinned(const Array& array) override {
    return at::globalContext().isPinnedPtr(array.data, c10::kCUDA);
  }

  Array upload(const Array& source, Device device) override {
    const c10::StreamGuard guard(upload_stream(torch_device(device)));
    Array target = Array::empty(source.kind, source.dtype, source.sizes, device);
    bytes_of(target).copy_(bytes_of(source), /*non_blocking=*/true);
    return target;
  }

  Array download(const Array& source) override {
    const Array dense = source.is_contiguous() ? source : source.clone();
    Array target =
        Array::in(source.kind, source.dtype, source.sizes, allocate_pinned(source.nbytes()));
    bytes_of(target).copy_(bytes_of(dense), /*non_blocking=*/true);
    return target;
  }

  std::shared_ptr<Event> record(Stream stream, Device device) override {
    return std::make_shared<TorchEvent>(stream == Stream::kUpload
                                            ? upload_stream(torch_device(device))
                                            : runtime().getStream(torch_device(device)));
  }

  void use_on_current_stream(const Array& array) override {
    if (array.data == nullptr) return;
    runtime().recordDataPtrOnStream(
        bytes_of(Array::in(array.kind, array.dtype, {0}, array.buffer, array.device))
            .storage()
            .data_ptr(),
        runtime().getStream(torch_device(array.device)));
  }

 private:
  // From the pool of high priority, which the streams that users make do not share by default.
  c10::Stream upload_stream(c10::Device device) {
    const std::scoped_lock lock(mutex_);
    auto found = upload_streams_.find(device.index());
    if (found == upload_streams_.end()) {
      const c10::Stream stream = runtime().getStreamFromGlobalPool(device, /*isHighPriority=*/true);
      found = upload_streams_.emplace(device.index(), stream).first;
    }
    return found->second;
  }

  std::mutex mutex_;
  std::map<c10::DeviceIndex, c10::Stream> upload_streams_;
};

}  // namespace

std::shared_ptr<Accelerator> Accelerator::of_torch() {
  return std::make_shared<TorchAccelerator>();
}

}  // namespace oxcart
