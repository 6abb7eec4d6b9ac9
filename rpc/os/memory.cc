#include "os/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <system_error>
#include <thread>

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
  std::jthread helper;
  if (bytes.size() >= kWorthAThread && usable_cores() > 1) {
    const std::size_t half = bytes.size() / 2;
    try {
      helper = std::jthread([=] { bytes.copy(target + half, bytes.size() - half, half); });
      bytes = bytes.substr(0, half);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // This thread copies all of it.
    }
  }
  bytes.copy(target, bytes.size());
}

Block copy_to_block(std::string_view bytes) {
  Block block = allocate_block(bytes.size());
  copy_bytes(bytes, block.data.get());
  return block;
}

}  // namespace oxcart::rpc
