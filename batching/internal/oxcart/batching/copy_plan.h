#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "oxcart/base/inlined_vector.h"
#include "oxcart/tree/array.h"
#include "oxcart/tree/detail/strided_copy.h"

namespace oxcart {

/// A list of strided copies and fills whose targets do not overlap. Stacking, joining, splitting
/// and padding all come down to one. Planning is arithmetic on addresses, and touches no data
/// unless `expect_runs` says so.
class CopyPlan {
 public:
  using Copy = StridedCopy;

  /// What a copy writes. Strides are in bytes.
  struct Region {
    char* data;
    ShapeView strides;
    ShapeView sizes;
    std::int64_t itemsize;
    ArrayDevice device;
  };

  /// `source` has the target's sizes. One on another device is fetched now, which waits for it.
  void add(const Region& target, const Array& source);
  void add(const Array& target, const Array& source) {
    add({target.data, target.strides, source.sizes, source.dtype.itemsize, target.device}, source);
  }
  /// `source` is on the target's device.
  void add(const Region& target, const char* source, ShapeView source_strides);
  void fill(const Region& target, const Pattern& pattern);
  /// The short way for contiguous bytes. A null `source` fills them with `pattern`.
  void add_run(ArrayDevice device, char* target, const char* source, std::int64_t bytes,
               const Pattern& pattern = {}) {
    if (bytes == 0) return;
    if (is_eager_ && device.is_cpu()) return write_run(target, source, bytes, pattern);
    Copy& copy = new_copy(device, bytes);
    copy.target = target;
    copy.source = source;
    copy.run = bytes;
    copy.pattern = pattern;
  }
  /// Announces so many calls of `add_run` for the CPU, with about `bytes` in all. If those are too
  /// few for threads, each is carried out at once, since to list a short run costs more than that.
  void expect_runs(std::size_t count, std::int64_t bytes);

  /// Those for the CPU. Dims that are contiguous on both sides have been merged.
  std::span<const Copy> copies() const { return {copies_.data(), copies_.size()}; }

  /// Runs the plan and empties it. A large one uses several threads. What is on a
  /// GPU is queued on the current stream, as one launch.
  void run();

 private:
  static void write_run(char* target, const char* source, std::int64_t bytes,
                        const Pattern& pattern);
  Copy& new_copy(ArrayDevice device, std::int64_t bytes) {
    if (!device.is_cpu()) return new_device_copy(device);
    bytes_ += bytes;
    return copies_.emplace_back();
  }
  Copy& new_device_copy(ArrayDevice device);
  Copy* begin_copy(const Region& target, const char* source, ShapeView source_strides);

  InlinedVector<Copy, 8> copies_;
  std::int64_t bytes_ = 0;
  bool is_eager_ = false;
  ArrayDevice device_{kCpu};
  std::vector<Copy> device_copies_;
  std::vector<Buffer> fetched_;
};

}  // namespace oxcart
