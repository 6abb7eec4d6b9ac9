#pragma once

#include <string_view>
#include <tuple>
#include <vector>

// What lets a program's own types be parts of trees.

/// Inside a struct, makes it travel as a dict of the named members. It is read from a dict,
/// namedtuple or dataclass, and needs a default constructor.
#define OXCART_FIELDS(...)                                                        \
  static constexpr std::string_view oxcart_field_names() { return #__VA_ARGS__; } \
  auto oxcart_fields() { return std::tie(__VA_ARGS__); }                          \
  auto oxcart_fields() const { return std::tie(__VA_ARGS__); }

namespace oxcart {

/// Specialise it for any other type, with `static U flatten(const T&)` and `static T unflatten(U)`,
/// where `U` is a type that can travel.
template <typename T>
struct Registered {};

/// One item per call of a batch, or per item of a `Batcher`'s batch.
template <typename T>
struct Each : std::vector<T> {
  using std::vector<T>::vector;
};

/// In a batched handler's result, a value that goes whole to every caller.
template <typename T>
struct Same {
  bool operator==(const Same&) const = default;

  T value;
};
template <typename T>
Same(T) -> Same<T>;

}  // namespace oxcart
