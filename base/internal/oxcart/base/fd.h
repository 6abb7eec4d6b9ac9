#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace oxcart {

/// Throws `errno` as a `std::system_error`.
[[noreturn]] void throw_errno(std::string_view action);

/// Changes in the child of each fork, so that an object can tell that it was inherited.
std::uint32_t fork_generation();

/// How many descriptors this process may have open.
std::uint64_t descriptor_limit();

/// An owned descriptor. A forked child closes them all, since a socket held open there would hide
/// this process's death from its peers.
class Fd {
 public:
  Fd() = default;
  /// Takes the result of a system call, and throws if it failed.
  Fd(int fd, std::string_view action);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(generation_, other.generation_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  std::uint32_t generation_ = 0;
};

}  // namespace oxcart
