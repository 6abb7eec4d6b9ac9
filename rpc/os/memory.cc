#include "os/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace oxcart::rpc {

Block allocate_block(std::size_t size) {
  constexpr std::size_t kCacheLine = 64;
  constexpr std::size_t kHugePage = 2 << 20;
  // Faulting in small pages costs more than filling them.
  const bool huge = size >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kCacheLine, size) != 0) throw std::bad_alloc();
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  return {std::shared_ptr<char>(static_cast<char*>(data), std::free), size};
}

Block copy_to_block(std::string_view bytes) {
  Block block = allocate_block(bytes.size());
  bytes.copy(block.data.get(), bytes.size());
  return block;
}

}  // namespace oxcart::rpc
