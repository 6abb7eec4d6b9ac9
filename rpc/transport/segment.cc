#include "transport/segment.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <utility>

#include "oxcart/base/shared_file.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

std::shared_ptr<Segment> Segment::create(std::uint64_t arena_bytes) {
  Fd fd = make_memfd("oxcart", Fd::InChild::kClosed);
  const std::size_t size = kArenaOffset + arena_bytes;
  if (ftruncate(fd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno("cannot size shared memory");
  }
  auto segment = std::make_shared<Segment>(fd, size);
  segment->fd_ = std::move(fd);
  if (!segment->reserve(0, kArenaOffset)) throw_errno("cannot reserve shared memory");
  return segment;
}

std::shared_ptr<Segment> Segment::map(const Fd& fd, std::uint64_t max_arena_bytes) {
  // The seals first: only then is the size final.
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  struct stat status{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd.get(), &status) != 0) {
    throw ProtocolError("the shared memory on offer is missing or not sealed");
  }
  // Huge pages can run out, which would be a bus error here.
  struct statfs system{};
  if (fstatfs(fd.get(), &system) != 0 || system.f_type != TMPFS_MAGIC) {
    throw ProtocolError("the shared memory on offer is not ordinary memory");
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size < kArenaOffset || size - kArenaOffset > max_arena_bytes) {
    throw ProtocolError("the shared memory on offer has the wrong size");
  }
  auto segment = std::make_shared<Segment>(fd, size);
  // A reader can do without it, at the cost of a copy, and further links cannot.
  if (std::cmp_less(fd.get(), descriptor_limit() / 2)) {
    const int own = fcntl(fd.get(), F_DUPFD_CLOEXEC, 0);
    if (own >= 0) segment->fd_ = Fd(own, "fcntl");
  }
  return segment;
}

Segment::Segment(const Fd& fd, std::size_t size)
    : mapping_(Mapping::shared(fd, 0, size)), size_(size) {
  if (!mapping_) throw_errno("cannot map shared memory");
}

bool Segment::reserve(std::size_t offset, std::size_t bytes) const {
  return reserve_pages(fd_, offset, bytes);
}

void Segment::discard(std::size_t offset, std::size_t bytes) const {
  fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

}  // namespace oxcart::rpc
