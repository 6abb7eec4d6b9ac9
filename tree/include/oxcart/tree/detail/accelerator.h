#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/strided_copy.h"

namespace oxcart {

/// A point in a stream's queue of work. Any thread may destroy one.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool has_passed() const = 0;
  virtual void wait() const = 0;
  /// Makes the calling thread's current stream wait for it. The thread itself does not.
  virtual void hold_current_stream() const = 0;
};

/// All that the core asks of GPUs. The libtorch adapter and the Python package each install one.
///
/// Python's takes the GIL. So neither it nor its events may be called by a thread that reads links,
/// or under a lock. Any other thread may call it, whatever its current device: a call touches only
/// the device that it names, and only `make_current` changes the thread's own.
class Accelerator {
 public:
  /// New memory for each source, which is complete after the event.
  struct Copies {
    std::vector<Buffer> targets;
    std::shared_ptr<Event> event;
  };

  /// The process's own. Throws `std::invalid_argument` if none is installed.
  static Accelerator& get();
  /// Returns the one before. An accelerator must outlive every thread that may use it.
  static Accelerator* install(Accelerator* accelerator);

  virtual ~Accelerator() = default;

  /// `device` with its index. Throws `std::invalid_argument` if there is no such device.
  virtual ArrayDevice open(ArrayDevice device) = 0;
  virtual void make_current(ArrayDevice device) = 0;

  /// For work on the current stream, after which it may be freed at once.
  virtual Buffer allocate(std::size_t nbytes, ArrayDevice device) = 0;
  virtual Buffer allocate_pinned(std::size_t nbytes, ArrayDevice device) = 0;
  /// Keeps the arrays' memory from reuse until the current stream has finished with it.
  virtual void use_on_current_stream(std::span<const Array> arrays, ArrayDevice device) = 0;

  /// An event on the current stream.
  virtual std::shared_ptr<Event> record(ArrayDevice device) = 0;
  /// Queues copies within the device, on its current stream.
  virtual void run(std::span<const StridedCopy> copies, ArrayDevice device) = 0;
  /// Between contiguous arrays of one size, of which at least one is on a GPU. It follows the work
  /// of the current stream, and returns once memory on the host is complete or free again.
  virtual void copy(const Array& target, const Array& source) = 0;
  /// Queues copies of contiguous, pinned arrays on a side stream. The caller keeps them unchanged
  /// until the event.
  virtual Copies upload(std::span<const Array> sources, ArrayDevice device) = 0;
  /// Queues copies of the device's contiguous arrays into pinned memory, on its current stream.
  virtual Copies download(std::span<const Array> sources, ArrayDevice device) = 0;
};

/// Waits for all that the calling thread has queued on `device`, which may be the CPU.
void finish_queued_work(ArrayDevice device);

}  // namespace oxcart
