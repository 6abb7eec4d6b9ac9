#pragma once

#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "oxcart/batching/staging.h"
#include "oxcart/definition.h"

namespace oxcart {

/// One worker's way to and from one GPU. The worker does not wait for a batch's results: it hands
/// the reply over, and assembles and uploads the next batch while the GPU computes.
class DeviceStage {
 public:
  /// It makes the device the calling thread's own.
  DeviceStage(std::shared_ptr<Accelerator> accelerator, Device device);

  Uploader& uploader() { return uploader_; }
  /// For the thread that is about to run the handler. It makes the device that thread's own.
  Tree receive(Transfer arguments);
  /// Runs `reply`, which must not throw, on another thread. Returns once the reply before it has
  /// been sent, so that a worker is never more than one batch ahead of its GPU.
  void reply_later(std::function<void()> reply);

 private:
  Uploader uploader_;
  std::mutex mutex_;
  std::future<void> last_reply_;  // Destroying it waits.
};

/// A worker's stages. An actor's methods may ask for different devices.
class WorkerStages {
 public:
  explicit WorkerStages(std::size_t worker) : worker_(worker) {}

  /// Null for the CPU.
  std::shared_ptr<DeviceStage> find(const FunctionOptions& options);

 private:
  std::size_t worker_;
  std::vector<std::shared_ptr<DeviceStage>> stages_;
};

/// Gives each of the devices its index. Throws `std::invalid_argument`.
void open_devices(FunctionOptions& options, std::size_t workers);

}  // namespace oxcart
