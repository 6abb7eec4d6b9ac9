#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/tree/tree.h"

// Short ways to write and compare trees, for all tests above rpc/.

namespace oxcart::test {

using Fields = std::vector<std::pair<std::string, Tree>>;

inline Tree leaf(Leaf leaf) { return {{}, {std::move(leaf)}}; }
inline Tree number(std::int64_t value) { return leaf(Value(value)); }
inline Tree text(std::string value) { return leaf(Value(std::move(value))); }

inline void graft(TreeBuilder& out, const Tree& tree) {
  out.rebuild(tree.structure, 0, [&](std::size_t index) {
    const TreeNode& node = tree.structure.nodes()[index];
    if (node.kind == NodeKind::kLeaf) out.leaf(Leaf(tree.leaves[node.first_leaf]));
    return node.kind == NodeKind::kLeaf;
  });
}

inline Tree list(const std::vector<Tree>& items, NodeKind kind = NodeKind::kList) {
  TreeBuilder out;
  out.open(kind, items.size());
  for (const Tree& item : items) graft(out, item);
  return std::move(out).finish();
}

inline Tree each(const std::vector<Tree>& items) { return list(items, NodeKind::kEach); }

inline Tree dict(const Fields& fields) {
  TreeBuilder out;
  out.open(NodeKind::kDict, fields.size());
  for (const auto& [key, item] : fields) {
    out.key(string_literal(key));
    graft(out, item);
  }
  return std::move(out).finish();
}

inline Tree arguments(const std::vector<Tree>& positional, const Fields& named = {}) {
  TreeBuilder out;
  out.open(NodeKind::kArguments, positional.size() + named.size());
  for (std::int64_t i = 0; i < std::ssize(positional); ++i) {
    out.key(int_literal(i));
    graft(out, positional[i]);
  }
  for (const auto& [key, item] : named) {
    out.key(string_literal(key));
    graft(out, item);
  }
  return std::move(out).finish();
}

inline const Array& array_at(const Tree& tree, std::size_t index = 0) {
  return std::get<Array>(tree.leaves.at(index));
}

/// An array that counts up from `start`.
template <typename T = std::int64_t>
Array counting_array(ShapeView sizes, std::int64_t start = 0) {
  Array array = Array::zeros<T>(sizes);
  for (T& element : array.elements<T>()) element = static_cast<T>(start++);
  return array;
}

/// A view with two dims exchanged.
inline Array transposed(Array array, std::size_t first = 0, std::size_t second = 1) {
  std::swap(array.sizes[first], array.sizes[second]);
  std::swap(array.strides[first], array.strides[second]);
  return array;
}

inline std::int64_t between(std::mt19937& random, std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(random() % (high - low + 1));
}

/// Random bytes under random strides: gaps, repeats, an offset and any order of dims.
inline Array random_array(std::mt19937& random, ShapeView sizes, ElementType type) {
  const auto rank = std::ssize(sizes);
  std::vector<std::int64_t> order;
  for (std::int64_t dim = 0; dim < rank; ++dim) {
    order.insert(order.begin() + (random() % 2 == 0 ? 0 : between(random, 0, dim)), dim);
  }
  const std::int64_t itemsize = DType::of(type).itemsize;
  Shape strides(rank);
  std::int64_t extent = 1;
  for (const std::int64_t dim : order) {
    extent *= random() % 4 == 0 ? 2 : 1;
    strides[dim] = random() % 8 == 0 ? 0 : extent * itemsize;
    extent *= std::max<std::int64_t>(sizes[dim], 1);
  }
  const std::int64_t offset = between(random, 0, 3);
  Array array = Array::zeros({extent + offset}, type);
  // No float whose bytes are all below 101 is a NaN.
  const unsigned bound = type == ElementType::kBool ? 2 : 101;
  for (char& byte : std::span(array.data, array.nbytes()))
    byte = static_cast<char>(random() % bound);
  array.data += offset * itemsize;
  array.sizes = Shape(sizes);
  array.strides = strides;
  return array;
}

inline std::string contents_of(const Array& array) {
  const Array copy = array.clone();
  return {copy.data, copy.data + copy.nbytes()};
}

inline bool same_leaf(const Leaf& a, const Leaf& b) {
  if (a.index() != b.index()) return false;
  if (const auto* value = std::get_if<Value>(&a)) return identical(*value, std::get<Value>(b));
  if (const auto* left = std::get_if<Array>(&a)) {
    const auto& right = std::get<Array>(b);
    return left->kind == right.kind && left->dtype == right.dtype && left->sizes == right.sizes &&
           contents_of(*left) == contents_of(right);
  }
  const auto& left = std::get<Composite>(a);
  const auto& right = std::get<Composite>(b);
  return left.kind == right.kind && left.coalesced == right.coalesced &&
         left.sizes == right.sizes && std::ranges::equal(left.parts, right.parts, same_leaf);
}

/// Equal in structure, key order included, and in every bit of every leaf.
inline testing::AssertionResult same(const Tree& actual, const Tree& expected) {
  if (actual.structure != expected.structure) {
    return testing::AssertionFailure()
           << "the structures differ " << expected.structure.difference(actual.structure);
  }
  for (std::size_t i = 0; i < expected.leaves.size(); ++i) {
    if (same_leaf(actual.leaves.at(i), expected.leaves[i])) continue;
    return testing::AssertionFailure()
           << "at " << quote_path(expected.structure.leaf_path(i)) << ": expected "
           << describe(expected.leaves[i]) << ", but got " << describe(actual.leaves[i]);
  }
  return testing::AssertionSuccess();
}

/// The message of the `Error` that `action` throws.
template <typename Error, typename Action>
std::string thrown(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace oxcart::test
