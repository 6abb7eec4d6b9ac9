#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/rpc/message.h"

namespace oxcart {

/// An unnamed file in memory, which grows as it is written. Failures are `std::system_error`s.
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
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  int fd() const { return fd_; }

  /// Reserves the memory first, so that touching it is never a bus error. `offset` is a multiple of
  /// the page size. The mapping lasts as long as this handle.
  std::span<char> map(std::uint64_t offset, std::size_t size);
  void write(std::uint64_t offset, std::string_view bytes) const;
  void read(std::uint64_t offset, std::span<char> bytes) const;

  /// After it, nobody can change the file.
  void seal() const;
  /// All of a sealed file. Writes to the mapping copy its pages.
  rpc::Block map_privately() const;

 private:
  std::size_t size() const;

  const int fd_;
  std::vector<std::span<char>> mappings_;
};

}  // namespace oxcart
