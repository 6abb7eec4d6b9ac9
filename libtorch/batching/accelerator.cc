// It uses only c10's interface to devices in general. So it compiles with no CUDA toolkit, and
// links to any build of libtorch.

#include "accelerator.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <map>
#include <optional>
#include <stdexcept>

#include "oxcart/base/mutex.h"
#include "oxcart/batching/device_copies.h"
#include "oxcart/libtorch/bridge.h"

namespace oxcart {
namespace {

// CUDA makes a context on a thread's current device, which is 0 in a new thread, whenever the
// thread touches an event. So each use is under a guard for the event's own device.
class TorchEvent final : public Event {
 public:
  explicit TorchEvent(c10::Stream stream) : device_(stream.device()), event_(device_.type()) {
    const c10::DeviceGuard guard(device_);
    event_->record(stream);
  }
  TorchEvent(const TorchEvent&) = delete;
  TorchEvent& operator=(const TorchEvent&) = delete;

  ~TorchEvent() override {
    try {
      const c10::DeviceGuard guard(device_);
      event_.reset();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The device has failed, which its other users are told.
    }
  }

  bool has_passed() const override {
    const c10::DeviceGuard guard(device_);
    return event_->query();
  }

  void wait() const override {
    const c10::DeviceGuard guard(device_);
    event_->synchronize();
  }

  void hold_current_stream() const override {
    const c10::DeviceGuard guard(device_);
    event_->block(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  }

 private:
  c10::Device device_;
  std::optional<c10::Event> event_;
};

class TorchAccelerator final : public Accelerator {
 public:
  explicit TorchAccelerator(c10::DeviceType type) : type_(type) {}

  ArrayDevice open(ArrayDevice device) override {
    const int count = c10::impl::hasDeviceGuardImpl(type_) ? runtime().deviceCount() : 0;
    if (count == 0 || device.index() >= count) {
      throw std::invalid_argument(c10::str("cannot use the device ", device.str(), ": torch finds ",
                                           count, " CUDA devices"));
    }
    at::globalContext().lazyInitDevice(type_);
    return device.has_index() ? device
                              : ArrayDevice(ArrayDeviceType::kCuda, runtime().getDevice().index());
  }

  void make_current(ArrayDevice device) override { runtime().setDevice(place(device)); }

  Buffer allocate(std::size_t nbytes, ArrayDevice device) override {
    return buffer_of(empty_bytes(nbytes, place(device)).storage());
  }

  Buffer allocate_pinned(std::size_t nbytes, ArrayDevice device) override {
    const c10::DeviceGuard guard(place(device));
    return buffer_of(pinned_bytes(nbytes).storage());
  }

  void use_on_current_stream(std::span<const Array> arrays, ArrayDevice device) override {
    const c10::Stream stream = runtime().getStream(place(device));
    for (const Array& array : arrays) {
      if (const auto* storage = array.buffer.owner<c10::Storage>()) {
        runtime().recordDataPtrOnStream(storage->data_ptr(), stream);
      }
    }
  }

  std::shared_ptr<Event> record(ArrayDevice device) override {
    return std::make_shared<TorchEvent>(runtime().getStream(place(device)));
  }

  void run(std::span<const StridedCopy> copies, ArrayDevice device) override {
    const c10::DeviceGuard guard(place(device));
    // A ROCm build of torch calls its GPUs CUDA too.
    const bool is_cuda = type_ == c10::kCUDA && !at::detail::getCUDAHooks().hasROCM();
    if (is_cuda && kernel_.why_unusable(device) == nullptr) {
      void* const stream = runtime().getStream(place(device)).native_handle();
      // Torch's allocators keep both buffers from reuse until the stream has passed this point.
      return kernel_.run(copies, device, stream, [&](const Array& table) {
        const at::Tensor pinned = pinned_bytes(table.nbytes()).copy_(bytes_at(table));
        return buffer_of(queue_copy(empty_bytes(table.nbytes(), place(device)), pinned).storage());
      });
    }
    for (const OperatorStep& step : operator_steps(copies, device)) {
      if (step.source) {
        view_at(step.target).copy_(view_at(*step.source));
      } else {
        view_at(step.target).fill_(step.value);
      }
    }
  }

  void copy(const Array& target, const Array& source) override {
    bytes_at(target).copy_(bytes_at(source));
  }

  Copies upload(std::span<const Array> sources, ArrayDevice device) override {
    const c10::DeviceGuard device_guard(place(device));  // Streams are made on first use.
    const c10::StreamGuard stream_guard(upload_stream(place(device)));
    return copy_each(sources, device,
                     [&](std::size_t nbytes) { return empty_bytes(nbytes, place(device)); });
  }

  Copies download(std::span<const Array> sources, ArrayDevice device) override {
    const c10::DeviceGuard guard(place(device));
    return copy_each(sources, device, [this](std::size_t nbytes) { return pinned_bytes(nbytes); });
  }

 private:
  c10::impl::VirtualGuardImpl runtime() const { return {type_}; }

  c10::Device place(ArrayDevice device) const {
    if (device.is_cpu()) return c10::kCPU;
    return {type_, static_cast<c10::DeviceIndex>(device.index())};
  }

  static at::Tensor empty_bytes(std::size_t nbytes, c10::Device device) {
    return at::empty({static_cast<std::int64_t>(nbytes)}, at::dtype(c10::kByte).device(device));
  }

  at::Tensor pinned_bytes(std::size_t nbytes) const {
    return at::empty({static_cast<std::int64_t>(nbytes)},
                     at::dtype(c10::kByte).pinned_memory(type_ == c10::kCUDA));
  }

  // A tensor of integers that does not own its memory.
  at::Tensor view_at(const Array& array) const {
    Shape strides = array.strides;
    for (std::int64_t& stride : strides) stride /= array.dtype.itemsize;
    const auto type = static_cast<c10::ScalarType>(array.dtype.scalar);
    return at::for_blob(array.data, {array.sizes.data(), array.sizes.size()})
        .strides(c10::IntArrayRef(strides.data(), strides.size()))
        .options(at::dtype(type).device(place(array.device)))
        .target_device(place(array.device))
        .make_tensor();
  }

  at::Tensor bytes_at(const Array& array) const {
    Array bytes = Array::over(array.kind, DType::of(ElementType::kUInt8),
                              {static_cast<std::int64_t>(array.nbytes())}, array.data);
    bytes.device = array.device;
    return view_at(bytes);
  }

  static at::Tensor queue_copy(const at::Tensor& target, const at::Tensor& source) {
    return target.copy_(source, /*non_blocking=*/true);
  }

  Copies copy_each(std::span<const Array> sources, ArrayDevice device,
                   FunctionRef<at::Tensor(std::size_t)> allocate_target) {
    Copies copies;
    for (const Array& source : sources) {
      const at::Tensor target = queue_copy(allocate_target(source.nbytes()), bytes_at(source));
      copies.targets.push_back(buffer_of(target.storage()));
    }
    copies.event = record(device);
    return copies;
  }

  // From the pool of high priority, which the streams that users make do not share by default.
  c10::Stream upload_stream(c10::Device device) {
    const Lock lock(mutex_);
    auto found = upload_streams_.find(device.index());
    if (found == upload_streams_.end()) {
      const c10::Stream stream = runtime().getStreamFromGlobalPool(device, /*isHighPriority=*/true);
      found = upload_streams_.emplace(device.index(), stream).first;
    }
    return found->second;
  }

  const c10::DeviceType type_;
  CopyKernel kernel_;
  Mutex mutex_;
  std::map<c10::DeviceIndex, c10::Stream> upload_streams_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Accelerator> make_torch_accelerator(c10::DeviceType type) {
  return std::make_unique<TorchAccelerator>(type);
}

}  // namespace oxcart
