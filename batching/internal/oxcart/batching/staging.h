#pragma once

#include <list>
#include <memory>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/batching/buffer_pool.h"
#include "oxcart/tree/detail/accelerator.h"
#include "oxcart/tree/tree.h"

// Moves trees to and from a GPU, without making its streams wait for the host.

namespace oxcart {

/// A tree whose arrays are complete only after the events.
struct Transfer {
  Tree tree;
  std::vector<std::shared_ptr<Event>> events{};
};

/// The way to one device. Any thread may use it.
class Uploader {
 public:
  /// Throws `std::invalid_argument` if there is no such device.
  explicit Uploader(ArrayDevice device);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  /// Waits for its uploads.
  ~Uploader();

  ArrayDevice device() const { return device_; }
  /// Pinned memory. What is assembled in it is uploaded without another copy.
  BufferPool& buffers() { return buffers_; }

  /// Starts to move the tree's arrays, on a side stream. NumPy's become tensors, where torch has
  /// their dtype. Nothing may write to them from now on. Those that are on the device already must
  /// have been written on the current stream.
  Transfer start(Tree tree);
  /// Makes the tree safe to use on the calling thread's current stream. It does not wait.
  Tree receive(Transfer transfer);

 private:
  // Pinned memory that the device may still be reading.
  struct InFlight {
    std::shared_ptr<Event> event;
    std::vector<Array> sources;
  };

  Array pinned(const Array& array);
  void release_finished();

  const ArrayDevice device_;
  BufferPool buffers_;
  Mutex mutex_;
  std::list<InFlight> in_flight_ OXCART_GUARDED_BY(mutex_);
};

bool is_on_host(const Tree& tree);

/// Queues the download of every array that is on a device, behind the work of its current stream.
/// The transfer owns all its memory, so the tree's may be reused at once.
Transfer start_download(const Tree& tree);
/// Waits.
Tree finish_download(Transfer transfer);
/// Both steps. Arrays that are on the host already are shared, not copied.
Tree download(const Tree& tree);

}  // namespace oxcart
