// Loaded with LD_PRELOAD, this makes chosen system calls misbehave. Each fault is off until a test
// turns it on through ctypes.

#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace {

struct Faults {
  std::atomic<size_t> max_transfer_bytes = SIZE_MAX;
  std::atomic<int> unreachable_port = -1;
  std::atomic<bool> shared_memory_full = false;
  std::atomic<bool> memfd_forbidden = false;
  std::atomic<bool> drops_descriptors = false;
  std::atomic<int> descriptors_received = 0;
  std::atomic<int> injected = 0;
};

Faults& faults() {
  static Faults instance;
  return instance;
}

template <typename Function>
Function* original(Function& /*replacement*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

int fail_with(int error) {
  ++faults().injected;
  errno = error;
  return -1;
}

size_t shorten(size_t size, size_t limit = faults().max_transfer_bytes) {
  if (size > limit) ++faults().injected;
  return std::min(size, limit);
}

std::vector<iovec> shorten(const msghdr& message) {
  std::vector<iovec> parts;
  size_t left = faults().max_transfer_bytes;
  for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) {
    parts.push_back({part.iov_base, shorten(part.iov_len, left)});
    left -= parts.back().iov_len;
  }
  return parts;
}

// As the kernel does when the process has no room for it.
void maybe_drop_descriptor(msghdr& message) {
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header == nullptr || !faults().drops_descriptors) return;
  if (++faults().descriptors_received % 2 != 0) return;
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
  close(fd);
  message.msg_controllen = 0;
  ++faults().injected;
}

bool is_unreachable(const sockaddr* address) {
  return address->sa_family == AF_INET &&
         ntohs(reinterpret_cast<const sockaddr_in*>(address)->sin_port) ==
             faults().unreachable_port;
}

}  // namespace

extern "C" {

void limit_transfers(int bytes) { faults().max_transfer_bytes = bytes; }
void make_unreachable(int port) { faults().unreachable_port = port; }
void fill_shared_memory() { faults().shared_memory_full = true; }
void forbid_memfd() { faults().memfd_forbidden = true; }
void drop_every_second_descriptor() { faults().drops_descriptors = true; }
int faults_injected() { return faults().injected; }

void reset_faults() {
  faults().max_transfer_bytes = SIZE_MAX;
  faults().unreachable_port = -1;
  faults().shared_memory_full = false;
  faults().memfd_forbidden = false;
  faults().drops_descriptors = false;
  faults().descriptors_received = 0;
  faults().injected = 0;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved.

ssize_t send(int fd, const void* data, size_t size, int flags) {
  static auto* const next = original(send, "send");
  return next(fd, data, shorten(size), flags);
}

ssize_t recv(int fd, void* data, size_t size, int flags) {
  static auto* const next = original(recv, "recv");
  return next(fd, data, shorten(size), flags);
}

ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  static auto* const next = original(sendmsg, "sendmsg");
  std::vector<iovec> parts = shorten(*message);
  msghdr shortened = *message;
  shortened.msg_iov = parts.data();
  return next(fd, &shortened, flags);
}

ssize_t recvmsg(int fd, msghdr* message, int flags) {
  static auto* const next = original(recvmsg, "recvmsg");
  std::vector<iovec> parts = shorten(*message);
  iovec* const whole = message->msg_iov;
  message->msg_iov = parts.data();
  const ssize_t result = next(fd, message, flags);
  message->msg_iov = whole;
  if (result > 0) maybe_drop_descriptor(*message);
  return result;
}

int connect(int fd, const sockaddr* address, socklen_t size) {
  static auto* const next = original(connect, "connect");
  return is_unreachable(address) ? fail_with(ENETUNREACH) : next(fd, address, size);
}

int fallocate(int fd, int mode, off_t offset, off_t size) {
  static auto* const next = original(fallocate, "fallocate");
  const bool reserves = (mode & FALLOC_FL_PUNCH_HOLE) == 0;
  return reserves && faults().shared_memory_full ? fail_with(ENOSPC) : next(fd, mode, offset, size);
}

int memfd_create(const char* name, unsigned flags) noexcept {
  static auto* const next = original(memfd_create, "memfd_create");
  return faults().memfd_forbidden ? fail_with(EPERM) : next(name, flags);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // extern "C"
