#include "os/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "oxcart/base/copy_threads.h"
#include "oxcart/base/cores.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kHugePage = 2 << 20;

// Faulting in small pages costs more than filling them, and freeing many holds up a link.
bool wants_huge_pages(std::size_t size) { return size >= 2 * kHugePage; }

}  // namespace

Message::Storage allocate_bytes(std::size_t size) {
  Message::Storage bytes = recycled_storage(size);
  void* data = bytes.get();
  if (wants_huge_pages(size) && std::align(kHugePage, kHugePage, data, size) != nullptr) {
    madvise(data, size, MADV_HUGEPAGE);
  }
  return bytes;
}

Block allocate_block(std::size_t size) {
  constexpr std::size_t kCacheLine = 64;
  const bool huge = wants_huge_pages(size);
  const std::size_t alignment = huge ? kHugePage : kCacheLine;
  // Aligned by hand: before 2.38, glibc's posix_memalign cannot reuse a chunk that it gave out for
  // the same size, so a stream of equal blocks grows the heap without bound.
  std::size_t room = size + alignment;
  const std::shared_ptr<void> memory(room > size ? std::malloc(room) : nullptr, std::free);
  void* data = memory.get();
  if (data == nullptr) throw std::bad_alloc();
  std::align(alignment, size, data, room);
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  return {std::shared_ptr<char>(memory, static_cast<char*>(data)), size};
}

void copy_bytes(std::string_view bytes, char* target) {
  constexpr std::size_t kWorthAThread = 4 << 20;
  if (bytes.size() < kWorthAThread || usable_cores() == 1) {
    bytes.copy(target, bytes.size());
    return;
  }
  const std::size_t half = (bytes.size() + 1) / 2;
  copy_on_threads(2,
                  [=](std::size_t part) { bytes.copy(target + part * half, half, part * half); });
}

Block copy_to_block(std::string_view bytes) {
  Block block = allocate_block(bytes.size());
  copy_bytes(bytes, block.data.get());
  return block;
}

}  // namespace oxcart::rpc
