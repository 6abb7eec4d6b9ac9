#include "oxcart/batching/buffer_pool.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <bit>
#include <list>
#include <mutex>
#include <utility>

namespace oxcart {
namespace {

constexpr std::size_t kSmallestPooled = 64 << 10;  // malloc keeps smaller ones warm by itself.
constexpr std::size_t kMaxIdleBytes = 256 << 20;
constexpr std::size_t kMaxIdleBuffers = 64;

// Four classes per doubling, so that batches of similar sizes share buffers.
std::size_t size_class(std::size_t nbytes) {
  const std::size_t step = std::bit_floor(nbytes) / 4;
  return (nbytes + step - 1) / step * step;
}

}  // namespace

struct BufferPool::Shelf {
  struct Buffer {
    c10::DataPtr memory;
    std::size_t capacity = 0;
  };

  Buffer take(std::size_t capacity) {
    std::unique_lock lock(mutex);
    const auto found = std::ranges::find(idle, capacity, &Buffer::capacity);
    if (found == idle.end()) {
      lock.unlock();
      return {c10::GetCPUAllocator()->allocate(capacity), capacity};
    }
    Buffer buffer = std::move(*found);
    idle.erase(found);
    idle_bytes -= capacity;
    return buffer;
  }

  void put(Buffer buffer) {
    const std::scoped_lock lock(mutex);
    const std::size_t budget = std::max(kMaxIdleBytes, 2 * buffer.capacity);
    idle_bytes += buffer.capacity;
    idle.push_front(std::move(buffer));
    while (idle_bytes > budget || idle.size() > kMaxIdleBuffers) {
      idle_bytes -= idle.back().capacity;
      idle.pop_back();
    }
  }

  std::mutex mutex;
  std::list<Buffer> idle;  // The warmest first.
  std::size_t idle_bytes = 0;
};

struct BufferPool::Loan {
  static void end(void* context) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
    if (const auto shelf = loan->shelf.lock()) shelf->put(std::move(loan->buffer));
  }

  Shelf::Buffer buffer;
  std::weak_ptr<Shelf> shelf;
};

BufferPool::BufferPool() : shelf_(std::make_shared<Shelf>()) {}

BufferPool::BufferPool(std::shared_ptr<Accelerator> accelerator, c10::Device device)
    : accelerator_(std::move(accelerator)), device_(device) {}

Array BufferPool::allocate(ArrayKind kind, DType dtype, c10::IntArrayRef sizes,
                           c10::Device device) {
  if (!device.is_cpu()) return Array::empty(kind, std::move(dtype), sizes, device);
  c10::Storage storage = allocate_on_host(checked_nbytes(sizes, dtype.itemsize));
  return Array::in(kind, std::move(dtype), sizes, std::move(storage));
}

void BufferPool::use_on_current_stream(const Array& array) const {
  if (!array.device.is_cpu() && array.storage) accelerator_->use_on_current_stream(array);
}

c10::Storage BufferPool::allocate_on_host(std::size_t nbytes) {
  if (accelerator_) return accelerator_->allocate_pinned(nbytes);  // It has a cache of its own.
  if (nbytes < kSmallestPooled) {
    return {c10::Storage::use_byte_size_t{}, static_cast<std::int64_t>(nbytes),
            c10::GetCPUAllocator(), /*resizable=*/true};
  }
  auto* loan = new Loan{shelf_->take(size_class(nbytes)), shelf_};
  return adopt_storage(loan->buffer.memory.get(), nbytes, loan, Loan::end);
}

}  // namespace oxcart
