#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace oxcart {

/// Throws `errno` as a `std::system_error`.
[[noreturn]] void throw_errno(std::string_view action);

/// Changes in the child of each fork, so that an object can tell that it was inherited.
std::uint32_t fork_generation();

/// How many descriptors this process may have open.
std::uint64_t descriptor_limit();

/// Orders what this thread has done before the closing of any later `Fd`. The thread sanitizer
/// needs that when a descriptor is about to be closed by a raw system call, which it does not see.
void before_unseen_close();

/// An owned descriptor.
class Fd {
 public:
  /// What a forked child does with it. A socket that stayed open there would hide this process's
  /// death from its peers.
  enum class InChild : std::uint8_t { kClosed, kKept };

  Fd() = default;
  /// Takes the result of a system call, and throws if it failed.
  Fd(int fd, std::string_view action, InChild in_child = InChild::kClosed);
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
  std::optional<std::uint32_t> generation_;  // Set if a forked child closes it.
};

}  // namespace oxcart
