#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace oxcart {

/// An unnamed file in memory, which grows as it is written. Failures are `std::system_error`s.
class SharedFile {
 public:
  SharedFile();
  /// Another handle on the file of `fd`.
  explicit SharedFile(int fd);
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  int fd() const { return fd_; }

  /// Reserves the memory first, so that touching it is never a bus error. `offset` is a multiple of
  /// the page size. The mapping lasts as long as this handle.
  std::span<char> map(std::uint64_t offset, std::size_t size);
  void write(std::uint64_t offset, std::string_view bytes) const;
  void read(std::uint64_t offset, std::span<char> bytes) const;

 private:
  const int fd_;
  std::vector<std::span<char>> mappings_;
};

}  // namespace oxcart
