#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "oxcart/tree/detail/accelerator.h"

namespace oxcart::test {

inline ArrayDevice gpu(int index) { return {ArrayDeviceType::kCuda, index}; }

/// Two GPUs at their least forgiving. Work happens only when something waits for it, each thread
/// has a stream of its own, and pinned memory is poisoned and reused as soon as it is freed.
class FakeAccelerator final : public Accelerator {
 public:
  static constexpr int kAll = std::numeric_limits<int>::max();

  struct Counts {
    int pinned_blocks = 0;
    int pinned_allocations = 0;
    int uploads = 0;  ///< Calls, of any number of arrays. Likewise the next three.
    int downloads = 0;
    int runs = 0;
    int uses = 0;
    int waits = 0;            ///< That have begun, for events of current streams.
    int waiting_threads = 0;  ///< That have ever begun such a wait.
  };

  Counts counts() {
    const std::scoped_lock lock(mutex_);
    return counts_;
  }

  bool reaches_waits(int waits) { return reaches(&Counts::waits, waits); }
  bool reaches_downloads(int downloads) { return reaches(&Counts::downloads, downloads); }

  /// Only the first `events` of the current streams can pass. Waiting for a later one blocks.
  void allow(int events) {
    const std::scoped_lock lock(mutex_);
    allowed_ = events;
    changed_.notify_all();
  }

  void fail_uploads(bool fail) { uploads_fail_ = fail; }
  void fail_downloads(bool fail) { downloads_fail_ = fail; }
  void fail_waits(bool fail) { waits_fail_ = fail; }
  /// `action` runs wherever Python's accelerator would take the GIL. Set it while none is calling.
  void on_each_call(std::function<void()> action) { on_each_call_ = std::move(action); }

  /// The device that the calling thread has made its own.
  ArrayDevice current() {
    const std::scoped_lock lock(mutex_);
    return current_.at(std::this_thread::get_id());
  }

  /// A kernel on the current stream, which negates int64s.
  Array negate(const Array& input) {
    Array output = Array::empty(input.kind, input.dtype, input.sizes, input.device);
    enqueue(current_stream(input.device), [input, output] {
      const auto* numbers = reinterpret_cast<const std::int64_t*>(input.data);
      const std::size_t count = input.nbytes() / sizeof(std::int64_t);
      std::transform(numbers, numbers + count, reinterpret_cast<std::int64_t*>(output.data),
                     std::negate());
    });
    return output;
  }

  ArrayDevice open(ArrayDevice device) override {
    on_each_call_();
    if (device.index() >= 2) throw std::invalid_argument("there is no " + device.str());
    return device.has_index() ? device : gpu(0);
  }

  void make_current(ArrayDevice device) override {
    on_each_call_();
    const std::scoped_lock lock(mutex_);
    current_.insert_or_assign(std::this_thread::get_id(), device);
  }

  // Host memory under a device's name, so only this class may touch its elements. It is never
  // freed, since queued work may still use it.
  Buffer allocate(std::size_t nbytes, ArrayDevice /*device*/) override {
    on_each_call_();
    Buffer buffer = Buffer::allocate(nbytes);
    std::fill_n(buffer.data(), nbytes, kPoison);
    const std::scoped_lock lock(mutex_);
    return device_memory_.emplace_back(std::move(buffer));
  }

  Buffer allocate_pinned(std::size_t nbytes, ArrayDevice /*device*/) override {
    on_each_call_();
    const std::scoped_lock lock(mutex_);
    ++counts_.pinned_allocations;
    auto found = std::ranges::find_if(blocks_, [nbytes](const Block& block) {
      return !block.lent && block.bytes.size() == nbytes;
    });
    if (found == blocks_.end()) {
      ++counts_.pinned_blocks;
      found = blocks_.emplace(found);
      found->bytes.resize(nbytes, kPoison);
    }
    found->lent = true;
    const auto release = [&block = *found](char* /*data*/) {
      std::ranges::fill(block.bytes, kPoison);
      block.lent = false;
    };
    return {std::shared_ptr<char>(found->bytes.data(), release), nbytes};
  }

  void use_on_current_stream(std::span<const Array> /*arrays*/, ArrayDevice /*device*/) override {
    count(&Counts::uses);
  }

  std::shared_ptr<Event> record(ArrayDevice device) override {
    return mark(current_stream(device));
  }

  void run(std::span<const StridedCopy> copies, ArrayDevice device) override {
    count(&Counts::runs);
    enqueue(current_stream(device),
            [copies = std::vector(copies.begin(), copies.end())] { run_on_host(copies, 0); });
  }

  void copy(const Array& target, const Array& source) override {
    on_each_call_();
    const std::scoped_lock lock(mutex_);
    for (const ArrayDevice device : {source.device, target.device}) {
      Queue& queue = queues_[current_stream(device)];
      queue.run_until(queue.work.size());
    }
    std::copy_n(source.data, source.nbytes(), target.data);
  }

  Copies upload(std::span<const Array> sources, ArrayDevice device) override {
    if (uploads_fail_) throw std::runtime_error("the device is out of memory");
    if (!std::ranges::all_of(sources, [this](const Array& source) { return is_pinned(source); })) {
      throw std::logic_error("a slow upload");
    }
    count(&Counts::uploads);
    return copy_each(sources, {device.index(), {}}, device, &FakeAccelerator::allocate);
  }

  Copies download(std::span<const Array> sources, ArrayDevice device) override {
    if (downloads_fail_) throw std::runtime_error("no pinned memory is left");
    count(&Counts::downloads);
    return copy_each(sources, current_stream(device), device, &FakeAccelerator::allocate_pinned);
  }

 private:
  static constexpr char kPoison = 0x6b;
  static constexpr auto kPatience = std::chrono::seconds(20);

  // A device's index, and the thread whose current stream it is. The upload stream has no thread.
  using StreamId = std::pair<int, std::thread::id>;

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
    Mark(FakeAccelerator& owner, ArrayDevice device, Queue& queue, int number)
        : owner_(owner), device_(device), queue_(queue), end_(queue.work.size()), number_(number) {}

    bool has_passed() const override {
      owner_.on_each_call_();
      const std::scoped_lock lock(owner_.mutex_);
      return queue_.done >= end_;
    }

    void wait() const override {
      thread_local std::set<const FakeAccelerator*> has_waited_for;  // Thread ids are reused.
      owner_.on_each_call_();
      std::unique_lock lock(owner_.mutex_);
      if (number_ > 0) {
        ++owner_.counts_.waits;
        if (has_waited_for.insert(&owner_).second) ++owner_.counts_.waiting_threads;
      }
      owner_.changed_.notify_all();
      owner_.changed_.wait_for(lock, kPatience, [this] { return number_ <= owner_.allowed_; });
      queue_.run_until(end_);
      if (owner_.waits_fail_) throw std::runtime_error("the device fell off the bus");
    }

    void hold_current_stream() const override {
      owner_.on_each_call_();
      owner_.enqueue(current_stream(device_),
                     [&queue = queue_, end = end_] { queue.run_until(end); });
    }

   private:
    FakeAccelerator& owner_;
    ArrayDevice device_;
    Queue& queue_;
    std::size_t end_;
    int number_;
  };

  static StreamId current_stream(ArrayDevice device) {
    return {device.index(), std::this_thread::get_id()};
  }

  bool is_pinned(const Array& array) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(
        blocks_, [&](const Block& block) { return block.bytes.data() == array.buffer.data(); });
  }

  std::shared_ptr<Event> mark(StreamId stream) {
    on_each_call_();
    const std::scoped_lock lock(mutex_);
    return std::make_shared<Mark>(*this, gpu(stream.first), queues_[stream],
                                  stream.second == std::thread::id() ? 0 : ++events_);
  }

  Copies copy_each(std::span<const Array> sources, StreamId stream, ArrayDevice device,
                   Buffer (FakeAccelerator::*allocate_target)(std::size_t, ArrayDevice)) {
    Copies copies;
    for (const Array& source : sources) {
      if (!source.is_contiguous()) throw std::logic_error("a transfer with gaps");
      char* const to =
          copies.targets.emplace_back((this->*allocate_target)(source.nbytes(), device)).data();
      enqueue(stream,
              [from = source.data, size = source.nbytes(), to] { std::copy_n(from, size, to); });
    }
    copies.event = mark(stream);
    return copies;
  }

  void enqueue(StreamId stream, std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queues_[stream].work.push_back(std::move(work));
  }

  void count(int Counts::* what) {
    on_each_call_();
    const std::scoped_lock lock(mutex_);
    ++(counts_.*what);
    changed_.notify_all();
  }

  bool reaches(int Counts::* what, int least) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kPatience, [&] { return counts_.*what >= least; });
  }

  std::atomic<bool> uploads_fail_ = false;
  std::atomic<bool> downloads_fail_ = false;
  std::atomic<bool> waits_fail_ = false;
  std::function<void()> on_each_call_ = [] {};
  std::mutex mutex_;
  std::condition_variable changed_;
  Counts counts_;
  int events_ = 0;
  int allowed_ = kAll;
  std::list<Block> blocks_;
  std::vector<Buffer> device_memory_;
  std::map<StreamId, Queue> queues_;
  std::map<std::thread::id, ArrayDevice> current_;
};

/// Makes a new fake the process's accelerator, for as long as it lives. The fake itself stays,
/// since a peer's threads may outlast a test.
class InstalledFake {
 public:
  InstalledFake() {
    static auto* const fakes = new std::list<FakeAccelerator>;
    fake_ = &fakes->emplace_back();
    previous_ = Accelerator::install(fake_);
  }
  InstalledFake(const InstalledFake&) = delete;
  InstalledFake& operator=(const InstalledFake&) = delete;
  ~InstalledFake() { Accelerator::install(previous_); }

  FakeAccelerator* get() const { return fake_; }
  FakeAccelerator* operator->() const { return fake_; }

 private:
  FakeAccelerator* fake_;
  Accelerator* previous_;
};

}  // namespace oxcart::test
