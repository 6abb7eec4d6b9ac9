#include "oxcart/base/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <tuple>

namespace oxcart {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kPrivate = MAP_PRIVATE | MAP_NORESERVE;

void unmap(char* start, const char* end) {
  if (start != end) munmap(start, end - start);
}

}  // namespace

std::size_t page_below(std::size_t offset) { return offset - offset % getpagesize(); }
std::size_t page_above(std::size_t offset) { return page_below(offset + getpagesize() - 1); }

Mapping Mapping::anonymous(std::size_t size) { return {size, kPrivate | MAP_ANONYMOUS, -1, 0}; }

Mapping Mapping::shared(const Fd& file, std::size_t offset, std::size_t size) {
  return {size, MAP_SHARED, file.get(), offset};
}

Mapping Mapping::copy_on_write(const Fd& file, std::size_t offset, std::size_t size) {
  return {size, kPrivate, file.get(), offset};
}

Mapping::Mapping(std::size_t size, int flags, int fd, std::size_t offset) {
  void* const data = mmap(nullptr, size, kReadWrite, flags, fd, static_cast<off_t>(offset));
  if (data != MAP_FAILED) pages_ = {static_cast<char*>(data), page_above(size)};
}

Mapping::~Mapping() { unmap(pages_.data(), pages_.data() + pages_.size()); }

void Mapping::shrink_to(std::span<char> part) {
  unmap(pages_.data(), part.data());
  unmap(part.data() + part.size(), pages_.data() + pages_.size());
  pages_ = part;
}

bool Mapping::move_over(char* address) {
  const std::size_t size = pages_.size();
  if (mremap(pages_.data(), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) != address) {
    return false;
  }
  pages_ = {};
  return true;
}

bool make_copy_on_write(std::span<char> pages, const Fd& file, std::size_t offset) {
  const auto remap = [&](int flags) {
    return mmap(pages.data(), pages.size(), kReadWrite, flags | MAP_FIXED, file.get(),
                static_cast<off_t>(offset)) != MAP_FAILED;
  };
  if (remap(kPrivate)) return true;
  std::ignore = remap(MAP_SHARED);  // Before 6.12, a failure can leave a hole.
  return false;
}

// A write that changes nothing, and cannot undo another thread's: if it fails, that one has copied
// the page. Compilers may drop other such writes, as an atomic OR with 0.
__attribute__((no_sanitize("thread"))) void detach_from_file(std::span<char> pages) {
  const std::size_t page = getpagesize();
  for (std::size_t at = 0; at < pages.size(); at += page) {
    volatile char* const byte = &pages[at];
    char value = *byte;
    __atomic_compare_exchange_n(byte, &value, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
}

}  // namespace oxcart
