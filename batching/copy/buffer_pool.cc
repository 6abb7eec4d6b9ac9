#include "oxcart/batching/buffer_pool.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <list>
#include <utility>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/tree/detail/accelerator.h"

namespace oxcart {
namespace {

constexpr std::size_t kSmallestPooled = 64 << 10;  // malloc keeps smaller ones warm by itself.
constexpr std::size_t kSmallestPinned = 512;
constexpr std::size_t kMaxIdleBytes = 256 << 20;
constexpr std::size_t kMaxIdleBuffers = 64;

// Four classes per doubling, so that batches of similar sizes share buffers.
std::size_t size_class(std::size_t nbytes) {
  const std::size_t step = std::bit_floor(nbytes) / 4;
  return (nbytes + step - 1) / step * step;
}

}  // namespace

struct BufferPool::FreeList {
  // Null if there is none.
  Buffer take(std::size_t capacity) {
    const Lock lock(mutex);
    const auto found = std::ranges::find(idle, capacity, &Buffer::size);
    if (found == idle.end()) return {};
    Buffer buffer = std::move(*found);
    idle.erase(found);
    idle_bytes -= capacity;
    return buffer;
  }

  void put(Buffer buffer) {
    std::list<Buffer> evicted;  // Freed with no lock held.
    const Lock lock(mutex);
    const std::size_t budget = std::max(kMaxIdleBytes, 2 * buffer.size());
    idle_bytes += buffer.size();
    idle.push_front(std::move(buffer));
    while (idle_bytes > budget || idle.size() > kMaxIdleBuffers) {
      idle_bytes -= idle.back().size();
      evicted.splice(evicted.end(), idle, std::prev(idle.end()));
    }
  }

  Mutex mutex;
  std::list<Buffer> idle OXCART_GUARDED_BY(mutex);  // The warmest first.
  std::size_t idle_bytes OXCART_GUARDED_BY(mutex) = 0;
};

// Gives a buffer back to its list, if the pool still exists.
struct BufferPool::Lease {
  Lease(Buffer taken, std::weak_ptr<FreeList> from)
      : buffer(std::move(taken)), free_list(std::move(from)) {}
  Lease(Lease&&) = default;
  Lease& operator=(Lease&&) = delete;
  ~Lease() {
    if (const auto list = free_list.lock()) list->put(std::move(buffer));
  }

  Buffer buffer;
  std::weak_ptr<FreeList> free_list;
};

BufferPool::BufferPool(ArrayDevice device)
    : free_list_(std::make_shared<FreeList>()), device_(device) {}

Array BufferPool::allocate(ArrayKind kind, DType dtype, ShapeView sizes, ArrayDevice device) {
  if (!device.is_cpu()) return Array::empty(kind, std::move(dtype), sizes, device);
  Buffer buffer = allocate_on_host(checked_nbytes(sizes, dtype.itemsize));
  return Array::in(kind, std::move(dtype), sizes, std::move(buffer));
}

bool BufferPool::has_pinned(const Array& array) const {
  const Lease* const lease = array.buffer.owner<Lease>();
  return !device_.is_cpu() && lease != nullptr && lease->free_list.lock() == free_list_;
}

void BufferPool::use_on_current_stream(std::span<const Array> arrays) const {
  if (device_.is_cpu()) return;
  std::vector<Array> used;
  std::ranges::copy_if(arrays, std::back_inserter(used), [this](const Array& array) {
    return array.device == device_ && array.buffer.size() > 0;
  });
  if (!used.empty()) Accelerator::get().use_on_current_stream(used, device_);
}

// Torch keeps pinned memory too, but in Python each request for it waits for the GIL.
Buffer BufferPool::allocate_on_host(std::size_t nbytes) {
  if (device_.is_cpu() && nbytes < kSmallestPooled) return Buffer::allocate(nbytes);
  const std::size_t capacity = size_class(std::max(nbytes, kSmallestPinned));
  Buffer buffer = free_list_->take(capacity);
  if (!buffer) {
    buffer = device_.is_cpu() ? Buffer::allocate(capacity)
                              : Accelerator::get().allocate_pinned(capacity, device_);
  }
  char* const data = buffer.data();
  return Buffer::adopt(data, nbytes, Lease(std::move(buffer), free_list_));
}

}  // namespace oxcart
