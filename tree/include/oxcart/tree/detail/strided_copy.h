#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "oxcart/base/inlined_vector.h"
#include "oxcart/tree/shape.h"

namespace oxcart {

/// One element's bytes, repeated. Elements of 1, 2, 4, 8 or 16 bytes have one, and any has zero.
using Pattern = std::array<char, 16>;

/// Copies or fills `run` contiguous bytes at each index of `dims`, which go from inner to outer.
struct StridedCopy {
  struct Dim {
    std::int64_t size;
    std::int64_t target_stride;
    std::int64_t source_stride;
  };

  /// Sets `run` and `dims` for an array that is not empty, and merges the dims that are contiguous
  /// on both sides. Strides are in bytes.
  void set_layout(ShapeView sizes, ShapeView target_strides, ShapeView source_strides,
                  std::int64_t itemsize) {
    run = itemsize;
    for (std::size_t i = sizes.size(); i-- > 0;) {
      const Dim dim{sizes[i], target_strides[i], source_strides[i]};
      if (dim.size == 1) continue;
      Dim bytes{run, 1, 1};
      Dim& inner = dims.empty() ? bytes : dims.back();
      if (dim.target_stride == inner.size * inner.target_stride &&
          dim.source_stride == inner.size * inner.source_stride) {
        inner.size *= dim.size;
        run = bytes.size;
      } else {
        dims.push_back(dim);
      }
    }
  }

  char* target = nullptr;
  const char* source = nullptr;  ///< Null for a fill.
  std::int64_t run = 0;
  Pattern pattern{};
  InlinedVector<Dim, 1> dims;
};

/// Runs copies whose targets do not overlap, and which write `bytes` in all.
void run_on_host(std::span<const StridedCopy> copies, std::int64_t bytes);
void fill_on_host(char* target, std::int64_t bytes, const Pattern& pattern);

/// How many threads share copies of so many bytes.
std::int64_t copy_threads_for(std::int64_t bytes);

}  // namespace oxcart
