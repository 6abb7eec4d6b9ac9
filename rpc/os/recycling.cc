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
struct FreeLists {
  std::array<Chunk*, kLargestRecycled / kStep + 1> by_steps{};
  std::size_t bytes = 0;
  std::size_t capacity = 0;  // None until there is a `ThreadCleanup`, nor after it.
  bool has_had_cleanup = false;
};
constinit thread_local FreeLists free_lists;

struct ThreadCleanup {
  ThreadCleanup() {
    free_lists.capacity = kMostRecycledBytes;
    free_lists.has_had_cleanup = true;
  }
  ThreadCleanup(const ThreadCleanup&) = delete;
  ThreadCleanup& operator=(const ThreadCleanup&) = delete;
  ~ThreadCleanup() {
    free_lists.capacity = free_lists.bytes = 0;
    for (Chunk*& top : free_lists.by_steps) {
      while (top != nullptr) operator delete(std::exchange(top, top->next));
    }
  }
};

// Never none, so that a chunk can hold its link.
std::size_t steps_of(std::size_t size) { return size / kStep + 1; }

}  // namespace

void* take_recycled(std::size_t size) {
  if (size >= kLargestRecycled) return operator new(size);
  FreeLists& own = free_lists;
  const std::size_t steps = steps_of(size);
  Chunk*& top = own.by_steps[steps];
  if (top != nullptr) {
    own.bytes -= steps * kStep;
    return std::exchange(top, top->next);
  }
  if (!own.has_had_cleanup) {
    thread_local const ThreadCleanup cleanup;
  }
  return operator new(steps * kStep);
}

void recycle(void* memory, std::size_t size) noexcept {
  FreeLists& own = free_lists;
  const std::size_t steps = steps_of(size);
  if (size >= kLargestRecycled || own.bytes + steps * kStep > own.capacity) {
    return operator delete(memory);
  }
  own.bytes += steps * kStep;
  own.by_steps[steps] = new (memory) Chunk{own.by_steps[steps]};
}

std::size_t recycled_bytes() { return free_lists.bytes; }

void Message::Release::operator()(char* bytes) const noexcept { recycle(bytes, size); }

}  // namespace oxcart::rpc
