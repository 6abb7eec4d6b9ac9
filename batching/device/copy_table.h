#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "device/copy_grid.h"
#include "oxcart/tree/detail/strided_copy.h"

namespace oxcart {

/// A plan in the form that the kernel reads. A fill's target must be aligned to its elements.
class CopyTable {
 public:
  explicit CopyTable(std::span<const StridedCopy> copies);

  std::span<const grid::Copy> copies() const { return copies_; }
  std::span<const grid::Dim> dims() const { return dims_; }
  grid::TableSize size() const { return {std::ssize(copies_), tiles_}; }
  std::size_t nbytes() const { return copies().size_bytes() + dims().size_bytes(); }
  /// `out` has room for `nbytes()`, and is aligned to 16.
  void write(void* out) const;

 private:
  void add(const StridedCopy& copy, std::int64_t skip, std::int64_t run);

  std::vector<grid::Copy> copies_;
  std::vector<grid::Dim> dims_;
  std::int64_t tiles_ = 0;
};

}  // namespace oxcart
