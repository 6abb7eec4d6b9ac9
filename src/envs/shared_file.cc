#include "envs/shared_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace oxcart {
namespace {

[[noreturn]] void fail(int code, std::string_view action, std::size_t size) {
  throw std::system_error(code, std::generic_category(),
                          fmt::format("cannot {} {} bytes of shared memory", action, size));
}

int opened(int fd) {
  if (fd < 0) throw std::system_error(errno, std::generic_category(), "cannot open shared memory");
  return fd;
}

template <typename Transfer, typename Byte>
void transfer_all(Transfer transfer, std::string_view action, int fd, std::uint64_t offset,
                  std::span<Byte> bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        transfer(fd, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done)));
    if (count <= 0) fail(count < 0 ? errno : ENODATA, action, bytes.size());
    done += count;
  }
}

}  // namespace

SharedFile::SharedFile() : fd_(opened(memfd_create("oxcart-envs", MFD_CLOEXEC))) {}

SharedFile::SharedFile(int fd) : fd_(opened(fcntl(fd, F_DUPFD_CLOEXEC, 0))) {}

SharedFile::~SharedFile() {
  for (const std::span<char> mapping : mappings_) munmap(mapping.data(), mapping.size());
  close(fd_);
}

std::span<char> SharedFile::map(std::uint64_t offset, std::size_t size) {
  const auto start = static_cast<off_t>(offset);
  if (TEMP_FAILURE_RETRY(fallocate(fd_, 0, start, static_cast<off_t>(size))) != 0) {
    fail(errno, "reserve", size);
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, start);
  if (data == MAP_FAILED) fail(errno, "map", size);
  return mappings_.emplace_back(static_cast<char*>(data), size);
}

void SharedFile::write(std::uint64_t offset, std::string_view bytes) const {
  transfer_all(pwrite, "write", fd_, offset, std::span(bytes));
}

void SharedFile::read(std::uint64_t offset, std::span<char> bytes) const {
  transfer_all(pread, "read", fd_, offset, bytes);
}

}  // namespace oxcart
