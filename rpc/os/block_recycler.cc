#include "os/block_recycler.h"

#include <utility>

#include "os/memory.h"

namespace oxcart::rpc {

Block BlockRecycler::allocate(std::size_t size) {
  constexpr std::size_t kSmallest = 4 << 20;  // malloc reuses smaller ones by itself.
  constexpr std::size_t kLargest = 256 << 20;
  if (size < kSmallest || size > kLargest) return allocate_block(size);
  std::unique_ptr<Block> block = exchange(nullptr);
  if (!block || block->size != size) {
    block.reset();
    block = std::make_unique<Block>(allocate_block(size));
  }
  char* const data = block->data.get();
  auto recycle = [owner = weak_from_this(), block = std::move(block)](const char*) mutable {
    if (const auto recycler = owner.lock()) recycler->exchange(std::move(block));
    block.reset();
  };
  return {{data, std::move(recycle)}, size};
}

}  // namespace oxcart::rpc
