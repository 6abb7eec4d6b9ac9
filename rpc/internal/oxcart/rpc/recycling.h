#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <unordered_map>
#include <utility>

#include "oxcart/rpc/message.h"

// Free lists for the small objects that each call makes. glibc keeps seven freed chunks of a size
// at hand, and a batch frees dozens at once. Here each thread keeps up to `kMostRecycledBytes`.
// Without them an empty call takes 10% more instructions, and 17% more with 32 in flight.
// A thread keeps no more chunks of a size than it has taken. A worker would otherwise collect those
// of the thread that reads, all over that one's heap, which malloc could then never shrink.

namespace oxcart::rpc {

/// A sanitized build recycles nothing, so that it sees every object's end.
#ifdef OXCART_SANITIZED
inline constexpr std::size_t kLargestRecycled = 0;
#else
inline constexpr std::size_t kLargestRecycled = 1024;
#endif
inline constexpr std::size_t kMostRecycledBytes = 256 << 10;

/// Like `operator new`.
void* take_recycled(std::size_t size);
/// Any thread may give memory back, with the size that it was taken for.
void recycle(void* memory, std::size_t size) noexcept;
/// What the calling thread keeps.
std::size_t recycled_bytes();

inline Message::Storage recycled_storage(std::size_t size) {
  return {static_cast<char*>(take_recycled(size)), {size}};
}

template <typename T>
struct Recycling {
  using value_type = T;

  Recycling() = default;
  template <typename Other>
  Recycling(const Recycling<Other>& /*other*/) {}  // NOLINT(google-explicit-constructor)

  // NOLINTBEGIN(bugprone-sizeof-expression): `T` may be a pointer.
  T* allocate(std::size_t count) {
    static_assert(alignof(T) <= __STDCPP_DEFAULT_NEW_ALIGNMENT__);
    return static_cast<T*>(take_recycled(count * sizeof(T)));
  }
  void deallocate(T* memory, std::size_t count) {
    recycle(static_cast<void*>(memory), count * sizeof(T));
  }
  // NOLINTEND(bugprone-sizeof-expression)

  bool operator==(const Recycling&) const = default;
};

template <typename Key, typename T>
using RecycledMap =
    std::unordered_map<Key, T, std::hash<Key>, std::equal_to<>, Recycling<std::pair<const Key, T>>>;

template <typename T, typename... Arguments>
std::shared_ptr<T> make_recycled(Arguments&&... arguments) {
  return std::allocate_shared<T>(Recycling<T>(), std::forward<Arguments>(arguments)...);
}

}  // namespace oxcart::rpc
