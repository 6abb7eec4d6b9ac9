#include "os/shared_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

namespace oxcart {
namespace {

constexpr int kSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW;

struct Descriptor {
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }
  int fd;
};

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

SharedFile::SharedFile(const std::string& name)
    : fd_(opened(memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING))) {}

SharedFile::SharedFile(int fd) : fd_(opened(fcntl(fd, F_DUPFD_CLOEXEC, 0))) {}

// The name is checked before the file is really opened, since opening a device or a pipe is an act.
std::unique_ptr<SharedFile> SharedFile::open_sealed(std::uint64_t process, std::uint64_t fd,
                                                    const std::string& name) {
  const Descriptor place{
      open(fmt::format("/proc/{}/fd/{}", process, fd).c_str(), O_PATH | O_CLOEXEC)};
  const std::string path = fmt::format("/proc/self/fd/{}", place.fd);
  std::error_code error;
  if (std::filesystem::read_symlink(path, error) != fmt::format("/memfd:{} (deleted)", name)) {
    return nullptr;
  }
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  const int seals = fcntl(file.fd, F_GET_SEALS);
  return seals >= 0 && (seals & kSeals) == kSeals ? std::make_unique<SharedFile>(file.fd) : nullptr;
}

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

void SharedFile::seal() const {
  if (fcntl(fd_, F_ADD_SEALS, kSeals) != 0) fail(errno, "seal", size());
}

rpc::Block SharedFile::map_privately() const {
  const std::size_t bytes = size();
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd_, 0);
  if (data == MAP_FAILED) fail(errno, "map", bytes);
  return {{static_cast<char*>(data), [bytes](char* start) { munmap(start, bytes); }}, bytes};
}

std::size_t SharedFile::size() const {
  struct stat status{};
  if (fstat(fd_, &status) != 0) fail(errno, "measure", 0);
  return status.st_size;
}

}  // namespace oxcart
