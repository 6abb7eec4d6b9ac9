#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>

namespace oxcart {

/// A vector that holds up to `N` elements with no allocation.
///
/// It appears in public headers, where a library's would make every user install that library.
template <typename T, std::size_t N>
class InlinedVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  InlinedVector() noexcept {}  // NOLINT(modernize-use-equals-default): that could zero `inline_`.
  explicit InlinedVector(std::size_t size, const T& value = T()) { resize(size, value); }
  InlinedVector(std::initializer_list<T> values) { append(values.begin(), values.end()); }
  template <std::forward_iterator Iterator>
  InlinedVector(Iterator first, Iterator last) {
    append(first, last);
  }
  template <std::ranges::forward_range Range>
  explicit InlinedVector(const Range& values) {
    append(std::ranges::begin(values), std::ranges::end(values));
  }
  InlinedVector(const InlinedVector& other) { append(other.begin(), other.end()); }
  InlinedVector(InlinedVector&& other) noexcept { take(other); }
  ~InlinedVector() { release(); }

  InlinedVector& operator=(const InlinedVector& other) {
    if (this == &other) return *this;
    clear();
    append(other.begin(), other.end());
    return *this;
  }
  InlinedVector& operator=(InlinedVector&& other) noexcept {
    if (this == &other) return *this;
    release();
    data_ = inline_data();
    capacity_ = N;
    take(other);
    return *this;
  }

  friend bool operator==(const InlinedVector& a, const InlinedVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t index) { return data_[index]; }
  const T& operator[](std::size_t index) const { return data_[index]; }
  T& front() { return data_[0]; }
  const T& front() const { return data_[0]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  void reserve(std::size_t capacity) {
    if (capacity > capacity_) grow(capacity);
  }
  void resize(std::size_t size, T value = T()) {  // NOLINT(*-value-param): it may be an element.
    reserve(size);
    if (size > size_) {
      std::uninitialized_fill(end(), data_ + size, value);
    } else {
      std::destroy(data_ + size, end());
    }
    size_ = size;
  }
  void clear() {
    std::destroy(begin(), end());
    size_ = 0;
  }

  /// The arguments may not refer to an element.
  template <typename... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    reserve(size_ + 1);
    T* const made = std::construct_at(end(), std::forward<Arguments>(arguments)...);
    ++size_;
    return *made;
  }
  void push_back(T value) { emplace_back(std::move(value)); }
  void pop_back() { std::destroy_at(data_ + --size_); }
  /// The range may not lie in this vector.
  template <std::forward_iterator Iterator>
  void append(Iterator first, Iterator last) {
    const auto count = static_cast<std::size_t>(std::distance(first, last));
    reserve(size_ + count);
    if constexpr (sizeof(T) == 1) {
      std::uninitialized_copy(first, last, end());
      size_ += count;
    } else {  // For a few elements, a loop is quicker than the call of memmove.
      for (; first != last; ++first, ++size_) std::construct_at(end(), *first);
    }
  }
  T* insert(const T* position, T value) {
    const std::ptrdiff_t index = position - data_;
    push_back(std::move(value));
    std::rotate(data_ + index, end() - 1, end());
    return data_ + index;
  }
  T* erase(const T* position) {
    T* const place = data_ + (position - data_);
    std::move(place + 1, end(), place);
    pop_back();
    return place;
  }

 private:
  T* inline_data() { return reinterpret_cast<T*>(inline_); }

  [[gnu::noinline]] void grow(std::size_t least) {
    const std::size_t capacity = std::max(least, 2 * capacity_);
    T* const larger = std::allocator<T>().allocate(capacity);
    std::uninitialized_move(begin(), end(), larger);
    release();
    data_ = larger;
    capacity_ = capacity;
  }

  void release() {
    std::destroy(begin(), end());
    if (data_ != inline_data()) std::allocator<T>().deallocate(data_, capacity_);
  }

  // This vector has no elements and no allocation.
  void take(InlinedVector& other) {
    size_ = other.size_;
    if (other.data_ == other.inline_data()) {
      for (std::size_t i = 0; i < size_; ++i) std::construct_at(data_ + i, std::move(other[i]));
      other.clear();
      return;
    }
    data_ = std::exchange(other.data_, other.inline_data());
    capacity_ = std::exchange(other.capacity_, N);
    other.size_ = 0;
  }

  T* data_ = inline_data();
  std::size_t size_ = 0;
  std::size_t capacity_ = N;
  alignas(T) std::byte inline_[N * sizeof(T)];  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace oxcart
