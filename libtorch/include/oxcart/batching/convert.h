#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>

#include "oxcart/libtorch/bridge.h"
#include "oxcart/libtorch/install_batching.h"
#include "oxcart/tree/convert.h"

// Lets libtorch's types be parts of trees.

namespace oxcart {

struct Padded;

namespace detail {

/// An undefined tensor is None.
void write_tensor(TreeBuilder& out, const at::TensorBase& tensor);
at::Tensor read_tensor(const Subtree& in);

template <std::derived_from<at::TensorBase> T>
struct Converter<T> {
  static void write(TreeBuilder& out, const T& tensor) { write_tensor(out, tensor); }
  static T read(const Subtree& in) { return T(read_tensor(in)); }
};
template <>
inline constexpr bool kIsTensor<at::Tensor> = true;

template <>
struct Converter<c10::Device> {
  static void write(TreeBuilder& out, const c10::Device& device);
  static c10::Device read(const Subtree& in);
};

template <>
struct Converter<c10::ScalarType> {
  static void write(TreeBuilder& out, c10::ScalarType type);
  static c10::ScalarType read(const Subtree& in);
};

template <>
struct Converter<Padded> {
  static void write(TreeBuilder& out, const Padded& padded);
  static Padded read(const Subtree& in);
};
template <>
inline constexpr bool kIsPadded<Padded> = true;

}  // namespace detail
}  // namespace oxcart
