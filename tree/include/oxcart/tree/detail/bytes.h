#pragma once

#include "oxcart/base/small_vector.h"

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "oxcart/tree/errors.h"

// The primitives of the tree encoding. docs/wire-format.md is its specification.

namespace oxcart {

/// Unlike a string, it is appended to inline, and holds a small tree's bytes with no allocation.
using ByteBuffer = SmallVector<char, 256>;

inline void put_bytes(std::string& out, std::string_view bytes) { out += bytes; }
inline void put_bytes(ByteBuffer& out, std::string_view bytes) {
  out.append(bytes.begin(), bytes.end());
}

template <typename Out, typename T>
void put(Out& out, const T& value) {
  if constexpr (sizeof value == 1) {
    out.push_back(static_cast<char>(value));
  } else {
    put_bytes(out, {reinterpret_cast<const char*>(&value), sizeof value});
  }
}

/// Seven bits a byte, the lowest first.
template <typename Out>
void put_count(Out& out, std::uint64_t count) {
  for (; count >= 0x80; count >>= 7) out.push_back(static_cast<char>(count | 0x80));
  out.push_back(static_cast<char>(count));
}

template <typename Out>
void put_string(Out& out, std::string_view bytes) {
  put_count(out, bytes.size());
  put_bytes(out, bytes);
}

[[noreturn]] inline void throw_malformed(std::string_view why) {
  throw EncodeError("malformed tree: " + std::string(why));
}

/// Throws `EncodeError` rather than read past its end.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::size_t left() const { return rest_.size(); }

  std::string_view take_bytes(std::uint64_t size) {
    if (size > rest_.size()) throw_malformed("it is cut short");
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }

  template <typename T>
  T take() {
    T value;
    const std::string_view bytes = take_bytes(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  /// Always fits an `int64_t`.
  std::uint64_t take_count() {
    std::uint64_t count = 0;
    for (int shift = 0; shift < 63; shift += 7) {
      const auto byte = take<std::uint8_t>();
      count |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return count;
    }
    throw_malformed("a count is too long");
  }

  /// A count of items that take a byte or more each, so it is safe to allocate for.
  std::uint64_t take_length() {
    const std::uint64_t length = take_count();
    if (length > left()) throw_malformed("a length is larger than the data");
    return length;
  }

  std::string_view take_string() { return take_bytes(take_count()); }

 private:
  std::string_view rest_;
};

}  // namespace oxcart
