#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/base/fd.h"
#include "oxcart/base/mapping.h"

namespace oxcart {

/// Makes an empty file in memory, which can be sealed. `name` shows only under /proc.
Fd make_memfd(const std::string& name, Fd::InChild in_child);
/// Backs a range of such a file with memory, without which a write to it could end in SIGBUS.
/// Returns false, with `errno` set, if there is none.
bool reserve_pages(const Fd& file, std::size_t offset, std::size_t size);

/// An unnamed file in memory, which grows as it is written. A forked child keeps it. Failures are
/// `std::system_error`s.
class SharedFile {
 public:
  /// `name` shows only under /proc.
  explicit SharedFile(const std::string& name);
  /// Another handle on the file of `fd`.
  explicit SharedFile(int fd);
  /// Null unless that descriptor of another process is a sealed file of that name, which this
  /// process may open.
  static std::unique_ptr<SharedFile> open_sealed(std::uint64_t process, std::uint64_t fd,
                                                 const std::string& name);

  int fd() const { return fd_.get(); }
  std::size_t size() const;

  /// Reserves the memory first, so that touching it is never a bus error. `offset` is a multiple of
  /// the page size. The mapping lasts as long as this handle.
  std::span<char> map(std::uint64_t offset, std::size_t size);
  void write(std::uint64_t offset, std::string_view bytes) const;
  void read(std::uint64_t offset, std::span<char> bytes) const;

  /// After it, nobody can change the file.
  void seal() const;
  /// Maps all of a sealed file. A write to the mapping copies its page.
  std::shared_ptr<char> map_privately() const;

 private:
  Fd fd_;
  std::vector<Mapping> mappings_;
};

}  // namespace oxcart
