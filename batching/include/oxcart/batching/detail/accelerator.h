#pragma once

#include "oxcart/tree/buffer.h"
#include "oxcart/tree/device.h"

#include <cstddef>
#include <memory>

#include "oxcart/tree/array.h"

namespace oxcart {

/// Whether copy plans run in Oxcart's CUDA kernel, rather than through torch's operators.
bool has_cuda_kernels();

/// A point in a stream's queue of work.
class Event {
 public:
  virtual ~Event() = default;
  virtual bool has_passed() const = 0;
  virtual void wait() const = 0;
  /// Makes the calling thread's current stream wait for it. The thread itself does not.
  virtual void hold_current_stream() const = 0;
};

/// What staging needs from GPUs. Transfers are only queued: they happen at some time before the
/// next event of their stream. Any thread may use it.
class Accelerator {
 public:
  enum class Stream : std::uint8_t { kCurrent, kUpload };

  /// On libtorch's streams, events and allocators.
  static std::shared_ptr<Accelerator> of_torch();
  virtual ~Accelerator() = default;

  /// `device` with its index. Throws `std::invalid_argument` if there is no such device.
  virtual Device open(Device device) = 0;
  virtual void make_current(Device device) = 0;

  virtual Buffer allocate_pinned(std::size_t nbytes) = 0;
  virtual bool is_pinned(const Array& array) = 0;

  /// On the upload stream. `source` is pinned and contiguous.
  virtual Array upload(const Array& source, Device device) = 0;
  /// Into pinned memory, on the current stream.
  virtual Array download(const Array& source) = 0;
  virtual std::shared_ptr<Event> record(Stream stream, Device device) = 0;
  /// Keeps an array's memory from reuse until the current stream has finished with it.
  virtual void use_on_current_stream(const Array& array) = 0;
};

}  // namespace oxcart
