#include "serving/device_stage.h"

#include <fmt/format.h>

#include <stdexcept>

namespace oxcart {

// Pinning memory would otherwise make a context on device 0, whichever device the worker has.
DeviceStage::DeviceStage(std::shared_ptr<Accelerator> accelerator, Device device)
    : uploader_(std::move(accelerator), device) {
  uploader_.accelerator().make_current(uploader_.device());
}

Tree DeviceStage::receive(Transfer arguments) {
  uploader_.accelerator().make_current(uploader_.device());
  return uploader_.receive(std::move(arguments));
}

void DeviceStage::reply_later(std::function<void()> reply) {
  // What the reply holds is let go of when it has run, not when its future is replaced.
  std::future<void> previous = std::async(std::launch::async, [reply = std::move(reply)]() mutable {
    std::exchange(reply, nullptr)();
  });
  {
    const std::scoped_lock lock(mutex_);
    std::swap(previous, last_reply_);
  }
  if (previous.valid()) previous.wait();
}

std::shared_ptr<DeviceStage> WorkerStages::find(const FunctionOptions& options) {
  if (options.devices.empty()) return nullptr;
  const Device device = options.devices[worker_ % options.devices.size()];
  if (device.is_cpu()) return nullptr;
  for (const auto& stage : stages_) {
    if (stage->uploader().device() == device) return stage;
  }
  return stages_.emplace_back(std::make_shared<DeviceStage>(options.accelerator, device));
}

void open_devices(FunctionOptions& options, std::size_t workers) {
  if (options.devices.size() > 1 && options.devices.size() != workers) {
    throw std::invalid_argument(
        fmt::format("a list of devices needs one for each worker, but there are {} for workers={}",
                    options.devices.size(), workers));
  }
  for (Device& device : options.devices) {
    if (!device.is_cpu()) device = options.accelerator->open(device);
  }
}

}  // namespace oxcart
