#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "oxcart/batching/detail/accelerator.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart::test {

inline Device gpu(int index) { return {DeviceType::kCuda, static_cast<int>(index)}; }

/// Two GPUs at their least forgiving. Work happens only when something waits for it, each thread
/// has a stream of its own, and pinned memory is poisoned and reused as soon as it is freed.
class FakeAccelerator final : public Accelerator {
 public:
  static constexpr int kAll = std::numeric_limits<int>::max();

  struct Counts {
    int pinned_blocks = 0;
    int pinned_allocations = 0;
    int uploads = 0;
    int downloads = 0;
    int uses = 0;
    int waits = 0;  ///< That have begun, for events of current streams.
  };

  Counts counts() {
    const std::scoped_lock lock(mutex_);
    return counts_;
  }

  bool reaches_waits(int waits) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kPatience, [&] { return counts_.waits >= waits; });
  }

  /// Only the first `events` of the current streams can pass. Waiting for a later one blocks.
  void allow(int events) {
    const std::scoped_lock lock(mutex_);
    allowed_ = events;
    changed_.notify_all();
  }

  void fail_uploads(bool fail) { uploads_fail_ = fail; }
  void fail_downloads(bool fail) { downloads_fail_ = fail; }
  void fail_waits(bool fail) { waits_fail_ = fail; }

  /// The device that the calling thread has made its own.
  Device current() {
    const std::scoped_lock lock(mutex_);
    return current_.at(std::this_thread::get_id());
  }

  /// A kernel on the current stream, which negates int64s.
  Array negate(const Array& input) {
    Array output = on_device(input, input.device);
    enqueue(Stream::kCurrent, input.device, [input, output] {
      const auto* numbers = reinterpret_cast<const std::int64_t*>(input.data);
      const std::size_t count = input.nbytes() / sizeof(std::int64_t);
      std::transform(numbers, numbers + count, reinterpret_cast<std::int64_t*>(output.data),
                     std::negate());
    });
    return output;
  }

  Device open(Device device) override {
    if (device.index() >= 2) throw std::invalid_argument("there is no " + device.str());
    return device.has_index() ? device : gpu(0);
  }

  void make_current(Device device) override {
    const std::scoped_lock lock(mutex_);
    current_.insert_or_assign(std::this_thread::get_id(), device);
  }

  Buffer allocate_pinned(std::size_t nbytes) override {
    const std::scoped_lock lock(mutex_);
    ++counts_.pinned_allocations;
    auto found = std::ranges::find_if(blocks_, [nbytes](const auto& block) {
      return !block->lent && block->bytes.size() == nbytes;
    });
    if (found == blocks_.end()) {
      ++counts_.pinned_blocks;
      found = blocks_.insert(found, std::make_shared<Block>());
      (*found)->bytes.resize(nbytes, kPoison);
    }
    (*found)->lent = true;
    const auto release = [block = *found](char* /*data*/) { give_back(*block); };
    return {std::shared_ptr<char>((*found)->bytes.data(), release), nbytes};
  }

  bool is_pinned(const Array& array) override {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(
        blocks_, [&](const auto& block) { return block->bytes.data() == array.buffer.data(); });
  }

  Array upload(const Array& source, Device device) override {
    if (uploads_fail_) throw std::runtime_error("the device is out of memory");
    if (!is_pinned(source) || !source.is_contiguous()) throw std::logic_error("a slow upload");
    Array target = on_device(source, device);
    enqueue(Stream::kUpload, device,
            [target, from = source.data] { std::copy_n(from, target.nbytes(), target.data); });
    count(&Counts::uploads);
    return target;
  }

  Array download(const Array& source) override {
    if (downloads_fail_) throw std::runtime_error("no pinned memory is left");
    Array target =
        Array::in(source.kind, source.dtype, source.sizes, allocate_pinned(source.nbytes()));
    enqueue(Stream::kCurrent, source.device,
            [source, to = target.data] { std::copy_n(source.data, source.nbytes(), to); });
    count(&Counts::downloads);
    return target;
  }

  std::shared_ptr<Event> record(Stream stream, Device device) override {
    const std::scoped_lock lock(mutex_);
    return std::make_shared<Mark>(*this, device, queue(stream, device),
                                  stream == Stream::kCurrent ? ++events_ : 0);
  }

  void use_on_current_stream(const Array& /*array*/) override { count(&Counts::uses); }

 private:
  static constexpr char kPoison = 0x6b;
  static constexpr auto kPatience = std::chrono::seconds(20);

  struct Block {
    std::vector<char> bytes;
    std::atomic<bool> lent = false;
  };

  struct Queue {
    void run_until(std::size_t end) {
      while (done < end) work[done++]();
    }

    std::vector<std::function<void()>> work;
    std::size_t done = 0;
  };

  class Mark final : public Event {
   public:
    Mark(FakeAccelerator& owner, Device device, Queue& queue, int number)
        : owner_(owner), device_(device), queue_(queue), end_(queue.work.size()), number_(number) {}

    bool has_passed() const override {
      const std::scoped_lock lock(owner_.mutex_);
      return queue_.done >= end_;
    }

    void wait() const override {
      std::unique_lock lock(owner_.mutex_);
      if (number_ > 0) ++owner_.counts_.waits;
      owner_.changed_.notify_all();
      owner_.changed_.wait_for(lock, kPatience, [this] { return number_ <= owner_.allowed_; });
      queue_.run_until(end_);
      if (owner_.waits_fail_) throw std::runtime_error("the device fell off the bus");
    }

    void hold_current_stream() const override {
      owner_.enqueue(Stream::kCurrent, device_,
                     [&queue = queue_, end = end_] { queue.run_until(end); });
    }

   private:
    FakeAccelerator& owner_;
    Device device_;
    Queue& queue_;
    std::size_t end_;
    int number_;
  };

  static void give_back(Block& block) {
    std::ranges::fill(block.bytes, kPoison);
    block.lent = false;
  }

  // Host memory under a device's name, so only this class may touch its elements.
  static Array on_device(const Array& like, Device device) {
    Array array = Array::empty(like.kind, like.dtype, like.sizes);
    std::fill_n(array.data, array.nbytes(), kPoison);
    array.device = device;
    return array;
  }

  Queue& queue(Stream stream, Device device) {
    return queues_[{device.index(),
                    stream == Stream::kCurrent ? std::this_thread::get_id() : std::thread::id()}];
  }

  void enqueue(Stream stream, Device device, std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queue(stream, device).work.push_back(std::move(work));
  }

  void count(int Counts::* what) {
    const std::scoped_lock lock(mutex_);
    ++(counts_.*what);
  }

  std::atomic<bool> uploads_fail_ = false;
  std::atomic<bool> downloads_fail_ = false;
  std::atomic<bool> waits_fail_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Counts counts_;
  int events_ = 0;
  int allowed_ = kAll;
  std::vector<std::shared_ptr<Block>> blocks_;
  std::map<std::pair<int, std::thread::id>, Queue> queues_;
  std::map<std::thread::id, Device> current_;
};

}  // namespace oxcart::test
