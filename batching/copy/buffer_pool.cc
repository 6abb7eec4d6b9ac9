#include "oxcart/batching/buffer_pool.h"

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

struct BufferPool::FreeList {
  Buffer take(std::size_t capacity) {
    std::unique_lock lock(mutex);
    const auto found = std::ranges::find(idle, capacity, &Buffer::size);
    if (found == idle.end()) {
      lock.unlock();
      return Buffer::allocate(capacity);
    }
    Buffer buffer = std::move(*found);
    idle.erase(found);
    idle_bytes -= capacity;
    return buffer;
  }

  void put(Buffer buffer) {
    const std::scoped_lock lock(mutex);
    const std::size_t budget = std::max(kMaxIdleBytes, 2 * buffer.size());
    idle_bytes += buffer.size();
    idle.push_front(std::move(buffer));
    while (idle_bytes > budget || idle.size() > kMaxIdleBuffers) {
      idle_bytes -= idle.back().size();
      idle.pop_back();
    }
  }

  std::mutex mutex;
  std::list<Buffer> idle;  // The warmest first.
  std::size_t idle_bytes = 0;
};

// Gives a buffer back to its list, if the pool still exists.
struct BufferPool::Lease {
  Lease(Buffer taken, std::weak_ptr<FreeList> from)
      : buffer(std::move(taken)), free_list(std::move(from)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    if (const auto list = free_list.lock()) list->put(std::move(buffer));
  }

  Buffer buffer;
  std::weak_ptr<FreeList> free_list;
};

BufferPool::BufferPool() : free_list_(std::make_shared<FreeList>()) {}

BufferPool::BufferPool(std::shared_ptr<Accelerator> accelerator, Device device)
    : accelerator_(std::move(accelerator)), device_(device) {}

Array BufferPool::allocate(ArrayKind kind, DType dtype, ShapeView sizes, Device device) {
  if (!device.is_cpu()) return Array::empty(kind, std::move(dtype), sizes, device);
  Buffer buffer = allocate_on_host(checked_nbytes(sizes, dtype.itemsize));
  return Array::in(kind, std::move(dtype), sizes, std::move(buffer));
}

void BufferPool::use_on_current_stream(const Array& array) const {
  if (!array.device.is_cpu() && array.buffer) accelerator_->use_on_current_stream(array);
}

Buffer BufferPool::allocate_on_host(std::size_t nbytes) {
  if (accelerator_) return accelerator_->allocate_pinned(nbytes);  // It has a cache of its own.
  if (nbytes < kSmallestPooled) return Buffer::allocate(nbytes);
  const auto lease = std::make_shared<Lease>(free_list_->take(size_class(nbytes)), free_list_);
  return {std::shared_ptr<char>(lease, lease->buffer.data()), nbytes};
}

}  // namespace oxcart
