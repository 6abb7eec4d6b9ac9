#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "oxcart/base/fd.h"

namespace oxcart {

std::size_t page_below(std::size_t offset);
std::size_t page_above(std::size_t offset);

/// Owned, writable pages. It is empty if the system refused them, and `errno` then says why.
class Mapping {
 public:
  /// Zeros, which take memory only where they are written.
  static Mapping anonymous(std::size_t size);
  static Mapping shared(const Fd& file, std::size_t offset, std::size_t size);
  /// It shows the file, but a write copies its page.
  static Mapping copy_on_write(const Fd& file, std::size_t offset, std::size_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : pages_(std::exchange(other.pages_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(pages_, other.pages_);
    return *this;
  }
  ~Mapping();

  explicit operator bool() const { return !pages_.empty(); }
  std::span<char> pages() const { return pages_; }

  /// Unmaps all but `part`, which is whole pages.
  void shrink_to(std::span<char> part);
  /// Puts these pages in the place of as many at `address`, in one step, and leaves them to the
  /// owner of those. Returns false if that failed.
  bool move_over(char* address);

 private:
  Mapping(std::size_t size, int flags, int fd, std::size_t offset);

  std::span<char> pages_;
};

/// Changes shared `pages`, which are at `offset` in `file`, in one step and with no more address
/// space. Returns false if that failed.
bool make_copy_on_write(std::span<char> pages, const Fd& file, std::size_t offset);
/// Has the kernel copy the `pages` of a copy-on-write mapping. Other threads may be writing to
/// them.
void detach_from_file(std::span<char> pages);

}  // namespace oxcart
