#include "gifts/allocation.h"

#include "oxcart/batching/detail/array.h"

namespace oxcart {
namespace {

void release(void* allocation) { delete static_cast<Allocation*>(allocation); }

}  // namespace

c10::Storage Allocation::storage_for(rpc::Block block, std::string to) {
  auto* const allocation = new Allocation{std::move(block), std::move(to)};
  return adopt_storage(allocation->block.data.get(), allocation->block.size, allocation, release);
}

Allocation* Allocation::of(const c10::Storage& storage) {
  return storage ? storage.data_ptr().cast_context<Allocation>(release) : nullptr;
}

}  // namespace oxcart
