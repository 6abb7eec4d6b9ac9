#include "serving/device_stage.h"

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace oxcart {

Tree DeviceStage::receive(Transfer arguments) {
  Accelerator::get().make_current(uploader_.device());
  return uploader_.receive(std::move(arguments));
}

void DeviceStage::reply_later(std::function<void()> reply) {
  auto sent = std::make_shared<std::promise<void>>();
  std::future<void> next = sent->get_future();
  replies_.post([reply = std::move(reply), sent = std::move(sent)]() mutable {
    std::exchange(reply, nullptr)();  // What it holds goes before the worker is let on.
    sent->set_value();
  });
  wait_for_last_reply(std::move(next));
}

void DeviceStage::wait_for_last_reply(std::future<void> next) {
  Lock lock(mutex_);
  const std::future<void> last = std::exchange(last_reply_, std::move(next));
  lock.unlock();
  if (last.valid()) last.wait();
}

WorkerStages::~WorkerStages() {
  for (const auto& stage : stages_) stage->wait_for_replies();
}

std::shared_ptr<DeviceStage> WorkerStages::find(const FunctionOptions& options) {
  if (options.devices.empty()) return nullptr;
  const ArrayDevice device = options.devices[worker_ % options.devices.size()];
  if (device.is_cpu()) return nullptr;
  for (const auto& stage : stages_) {
    if (stage->uploader().device() == device) return stage;
  }
  return stages_.emplace_back(std::make_shared<DeviceStage>(device));
}

void open_devices(FunctionOptions& options, std::size_t workers) {
  if (options.devices.size() > 1 && options.devices.size() != workers) {
    throw std::invalid_argument(
        fmt::format("a list of devices needs one for each worker, but there are {} for workers={}",
                    options.devices.size(), workers));
  }
  for (ArrayDevice& device : options.devices) {
    if (!device.is_cpu()) device = Accelerator::get().open(device);
  }
}

}  // namespace oxcart
