#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "oxcart/base/inlined_vector.h"

// Writes and reads the fields that frames, trees and the messages of services are made of.

namespace oxcart {

/// Unlike a string, it is appended to inline, and holds a small tree's bytes with no allocation.
using ByteBuffer = InlinedVector<char, 256>;

template <typename T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline void put_bytes(std::string& out, std::string_view bytes) { out += bytes; }
inline void put_bytes(ByteBuffer& out, std::string_view bytes) {
  out.append(bytes.begin(), bytes.end());
}

template <typename Out, typename T>
void put(Out& out, const T& value) {
  if constexpr (sizeof value == 1) {
    out.push_back(static_cast<char>(value));
  } else {
    put_bytes(out, oxcart::bytes_of(value));
  }
}

/// Writes seven bits a byte, the lowest first.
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

/// Takes fields off the front of untrusted bytes. Rather than read past their end, it calls
/// `Refuse` with the reason, and that throws the error of the format that is being read.
template <void (*Refuse)(std::string_view)>
class BasicByteReader {
 public:
  BasicByteReader() = default;
  explicit BasicByteReader(std::string_view bytes) : rest_(bytes) {}

  std::size_t left() const { return rest_.size(); }

  std::string_view take_bytes(std::uint64_t size) {
    if (size > rest_.size()) refuse("it is cut short");
    const std::string_view bytes(rest_.data(), size);  // NOLINT(*-data-usage): it is sized.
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

  /// The count always fits an `int64_t`.
  std::uint64_t take_count() {
    std::uint64_t count = 0;
    for (int shift = 0; shift < 63; shift += 7) {
      const auto byte = take<std::uint8_t>();
      count |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return count;
    }
    refuse("a count is too long");
  }

  /// Takes a count of items that need a byte or more each, so it is safe to allocate for.
  std::uint64_t take_length() {
    const std::uint64_t length = take_count();
    if (length > left()) refuse("a length is larger than the data");
    return length;
  }

  /// Takes what `put_string` wrote.
  std::string_view take_string() { return take_bytes(take_count()); }
  /// Takes a text that follows its size, which is a `Size`.
  template <typename Size>
  std::string take_text() {
    return std::string(take_bytes(take<Size>()));
  }

 private:
  [[noreturn]] static void refuse(std::string_view why) {
    Refuse(why);
    __builtin_unreachable();
  }

  std::string_view rest_;
};

}  // namespace oxcart
