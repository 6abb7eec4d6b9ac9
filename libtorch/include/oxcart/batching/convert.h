#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>

#include "oxcart/libtorch/install_batching.h"
#include "oxcart/tree/convert.h"
#include "oxcart/tree/torch_bridge.h"

// Lets libtorch's types be parts of trees.

namespace oxcart {

struct Padded;

namespace detail {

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
