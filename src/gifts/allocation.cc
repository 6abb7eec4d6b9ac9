#include "gifts/allocation.h"

#include <memory>

namespace oxcart {

Buffer Allocation::buffer_for(rpc::Block block, std::string to) {
  // NOLINTNEXTLINE(modernize-make-unique): Clang 15 cannot make an aggregate with it.
  std::unique_ptr<Allocation> allocation(new Allocation{std::move(block), std::move(to)});
  const rpc::Block& memory = allocation->block;
  return Buffer::adopt(memory.data.get(), memory.size, std::move(allocation));
}

Allocation* Allocation::of(const Buffer& buffer) {
  const auto* const owner = buffer.owner<std::unique_ptr<Allocation>>();
  return owner != nullptr ? owner->get() : nullptr;
}

}  // namespace oxcart
