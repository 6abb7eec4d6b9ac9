#include "oxcart/rpc/recycling.h"

#include <array>
#include <new>

namespace oxcart::rpc {
namespace {

constexpr std::size_t kStep = 64;

struct Chunk {
  Chunk* next;
};

struct FreeList {
  Chunk* top = nullptr;
  std::size_t room = 0;  // How many more chunks the thread has taken than it has kept.
};

// It has no destructor, since other destructors may use it as their thread ends.
struct FreeLists {
  std::array<FreeList, kLargestRecycled / kStep + 1> by_steps{};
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
    for (FreeList& list : free_lists.by_steps) {
      while (list.top != nullptr) operator delete(std::exchange(list.top, list.top->next));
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
  FreeList& list = own.by_steps[steps];
  ++list.room;
  if (list.top != nullptr) {
    own.bytes -= steps * kStep;
    return std::exchange(list.top, list.top->next);
  }
  if (!own.has_had_cleanup) {
    thread_local const ThreadCleanup cleanup;
  }
  return operator new(steps * kStep);
}

void recycle(void* memory, std::size_t size) noexcept {
  FreeLists& own = free_lists;
  const std::size_t steps = steps_of(size);
  if (size >= kLargestRecycled) return operator delete(memory);
  FreeList& list = own.by_steps[steps];
  if (list.room == 0 || own.bytes + steps * kStep > own.capacity) return operator delete(memory);
  --list.room;
  own.bytes += steps * kStep;
  list.top = new (memory) Chunk{list.top};
}

std::size_t recycled_bytes() { return free_lists.bytes; }

void Message::Release::operator()(char* bytes) const noexcept { recycle(bytes, size); }

}  // namespace oxcart::rpc
