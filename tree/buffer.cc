#include "oxcart/tree/buffer.h"

#include <cstdint>
#include <new>

namespace oxcart {

// One allocation for the count and the data. An aligned one would cost twice as much.
Buffer Buffer::allocate(std::size_t size) {
  // No address space is larger. The sanitizers would abort rather than throw.
  if (size > std::size_t{1} << 56) throw std::bad_alloc();
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  auto memory = std::make_shared_for_overwrite<char[]>(size + kAlignment);
  char* const data = memory.get() + -reinterpret_cast<std::uintptr_t>(memory.get()) % kAlignment;
  return {std::shared_ptr<char>(std::move(memory), data), size};
}

}  // namespace oxcart
