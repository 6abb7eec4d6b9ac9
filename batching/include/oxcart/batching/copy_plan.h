#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>

#include "oxcart/batching/array.h"

namespace oxcart {

/// A list of strided copies whose targets do not overlap. Stacking, joining and splitting all
/// come down to one. Planning is arithmetic on addresses, and touches no data.
class CopyPlan {
 public:
  struct Dim {
    std::int64_t size;
    std::int64_t target_stride;
    std::int64_t source_stride;  ///< Zero repeats the source, which makes the copy a fill.
  };

  /// Copies `run` contiguous bytes at each index of `dims`, which go from inner to outer.
  struct Copy {
    char* target;
    const char* source;
    std::int64_t run;
    c10::SmallVector<Dim, 2> dims;
  };

  /// Strides are in bytes. Dims that are contiguous on both sides are merged.
  void add(char* target, c10::IntArrayRef target_strides, const char* source,
           c10::IntArrayRef source_strides, c10::IntArrayRef sizes, std::int64_t itemsize);
  void add(const Array& target, const Array& source) {
    add(target.data, target.strides, source.data, source.strides, source.sizes,
        source.dtype.itemsize);
  }

  std::span<const Copy> copies() const { return {copies_.data(), copies_.size()}; }

  /// Runs the plan on the CPU and empties it. A large one uses up to torch's number of threads.
  void run();

 private:
  c10::SmallVector<Copy, 8> copies_;
  std::int64_t bytes_ = 0;
};

}  // namespace oxcart
