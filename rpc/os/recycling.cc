#include "oxcart/rpc/recycling.h"

#include <array>
#include <new>

namespace oxcart::rpc {
namespace {

constexpr std::size_t kStep = 64;

struct Chunk {
  Chunk* next;
};

// It has no destructor, since other destructors may use it as their thread ends.
struct Shelves {
  std::array<Chunk*, kLargestRecycled / kStep + 1> by_steps{};
  std::size_t bytes = 0;
  std::size_t capacity = 0;  // None until there is a `Keeper`, nor after it.
  bool has_had_keeper = false;
};
constinit thread_local Shelves shelves;

struct Keeper {
  Keeper() {
    shelves.capacity = kMostRecycledBytes;
    shelves.has_had_keeper = true;
  }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() {
    shelves.capacity = shelves.bytes = 0;
    for (Chunk*& top : shelves.by_steps) {
      while (top != nullptr) operator delete(std::exchange(top, top->next));
    }
  }
};

// Never none, so that a chunk can hold its link.
std::size_t steps_of(std::size_t size) { return size / kStep + 1; }

}  // namespace

void* take_recycled(std::size_t size) {
  if (size >= kLargestRecycled) return operator new(size);
  Shelves& own = shelves;
  const std::size_t steps = steps_of(size);
  Chunk*& top = own.by_steps[steps];
  if (top != nullptr) {
    own.bytes -= steps * kStep;
    return std::exchange(top, top->next);
  }
  if (!own.has_had_keeper) {
    thread_local const Keeper keeper;
  }
  return operator new(steps * kStep);
}

void recycle(void* memory, std::size_t size) noexcept {
  Shelves& own = shelves;
  const std::size_t steps = steps_of(size);
  if (size >= kLargestRecycled || own.bytes + steps * kStep > own.capacity) {
    return operator delete(memory);
  }
  own.bytes += steps * kStep;
  own.by_steps[steps] = new (memory) Chunk{own.by_steps[steps]};
}

std::size_t recycled_bytes() { return shelves.bytes; }

void Message::Release::operator()(char* bytes) const noexcept { recycle(bytes, size); }

}  // namespace oxcart::rpc
