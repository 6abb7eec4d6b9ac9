#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/base/serial_executor.h"
#include "oxcart/batching/staging.h"
#include "oxcart/definition.h"

namespace oxcart {

/// One worker's way to and from one GPU. The worker does not wait for a batch's results: it hands
/// the reply over, and assembles and uploads the next batch while the GPU computes.
class DeviceStage {
 public:
  explicit DeviceStage(ArrayDevice device) : uploader_(device) {}
  DeviceStage(const DeviceStage&) = delete;
  DeviceStage& operator=(const DeviceStage&) = delete;
  /// It does not wait for a reply, which may need the GIL that this thread holds.
  ~DeviceStage() { replies_.detach(); }

  Uploader& uploader() { return uploader_; }
  /// For the thread that is about to run the handler. It makes the device that thread's own.
  Tree receive(Transfer arguments);
  /// Runs `reply`, which must not throw and must own all that it uses, on the stage's thread.
  /// Returns once the reply before it has been sent, so that a worker is never more than one batch
  /// ahead of its GPU.
  void reply_later(std::function<void()> reply);
  void wait_for_replies() { wait_for_last_reply({}); }

 private:
  void wait_for_last_reply(std::future<void> next);

  Uploader uploader_;
  Mutex mutex_;
  std::future<void> last_reply_ OXCART_GUARDED_BY(mutex_);
  SerialExecutor replies_{"oxcart-replies"};
};

/// The GPU of a stage, which is null for the CPU.
inline std::optional<ArrayDevice> device_of(const std::shared_ptr<DeviceStage>& stage) {
  return stage ? std::optional(stage->uploader().device()) : std::nullopt;
}

/// A worker's stages. An actor's methods may ask for different devices.
class WorkerStages {
 public:
  explicit WorkerStages(std::size_t worker) : worker_(worker) {}
  WorkerStages(const WorkerStages&) = delete;
  WorkerStages& operator=(const WorkerStages&) = delete;
  /// Waits for their replies.
  ~WorkerStages();

  /// Null for the CPU.
  std::shared_ptr<DeviceStage> find(const FunctionOptions& options);

 private:
  std::size_t worker_;
  std::vector<std::shared_ptr<DeviceStage>> stages_;
};

/// Gives each of the devices its index. Throws `std::invalid_argument`.
void open_devices(FunctionOptions& options, std::size_t workers);

}  // namespace oxcart
