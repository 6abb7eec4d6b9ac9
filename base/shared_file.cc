#include "oxcart/base/shared_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

namespace oxcart {
namespace {

constexpr int kSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW;
constexpr std::string_view kCannotOpen = "cannot open shared memory";

// Empty if the file cannot be opened.
Fd try_open(const std::string& path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC);
  return fd >= 0 ? Fd(fd, kCannotOpen) : Fd();
}

[[noreturn]] void fail(int code, std::string_view action, std::size_t size) {
  throw std::system_error(code, std::generic_category(),
                          fmt::format("cannot {} {} bytes of shared memory", action, size));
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

Fd make_memfd(const std::string& name, Fd::InChild in_child) {
  return {memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), kCannotOpen, in_child};
}

bool reserve_pages(const Fd& file, std::size_t offset, std::size_t size) {
  return TEMP_FAILURE_RETRY(
             fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size))) == 0;
}

SharedFile::SharedFile(const std::string& name) : fd_(make_memfd(name, Fd::InChild::kKept)) {}

SharedFile::SharedFile(int fd)
    : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0), kCannotOpen, Fd::InChild::kKept) {}

// The name is checked before the file is really opened, since opening a device or a pipe has
// effects.
std::unique_ptr<SharedFile> SharedFile::open_sealed(std::uint64_t process, std::uint64_t fd,
                                                    const std::string& name) {
  const Fd place = try_open(fmt::format("/proc/{}/fd/{}", process, fd), O_PATH);
  const std::string path = fmt::format("/proc/self/fd/{}", place.get());
  std::error_code error;
  if (std::filesystem::read_symlink(path, error) != fmt::format("/memfd:{} (deleted)", name)) {
    return nullptr;
  }
  const Fd file = try_open(path, O_RDONLY);
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals) return nullptr;
  return std::make_unique<SharedFile>(file.get());
}

std::span<char> SharedFile::map(std::uint64_t offset, std::size_t size) {
  if (!reserve_pages(fd_, offset, size)) fail(errno, "reserve", size);
  Mapping mapping = Mapping::shared(fd_, offset, size);
  if (!mapping) fail(errno, "map", size);
  return mappings_.emplace_back(std::move(mapping)).pages().first(size);
}

void SharedFile::write(std::uint64_t offset, std::string_view bytes) const {
  transfer_all(pwrite, "write", fd(), offset, std::span(bytes));
}

void SharedFile::read(std::uint64_t offset, std::span<char> bytes) const {
  transfer_all(pread, "read", fd(), offset, bytes);
}

void SharedFile::seal() const {
  if (fcntl(fd(), F_ADD_SEALS, kSeals) != 0) fail(errno, "seal", size());
}

std::shared_ptr<char> SharedFile::map_privately() const {
  const std::size_t bytes = size();
  Mapping mapping = Mapping::copy_on_write(fd_, 0, bytes);
  if (!mapping) fail(errno, "map", bytes);
  const auto owner = std::make_shared<Mapping>(std::move(mapping));
  return {owner, owner->pages().data()};
}

std::size_t SharedFile::size() const {
  struct stat status{};
  if (fstat(fd(), &status) != 0) fail(errno, "measure", 0);
  return status.st_size;
}

}  // namespace oxcart
