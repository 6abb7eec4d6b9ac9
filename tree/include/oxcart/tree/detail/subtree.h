#pragma once

#include <complex>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/base/function_ref.h"
#include "oxcart/tree/tree.h"

namespace oxcart::detail {

/// A node of a tree, or a row of one of its arrays, as it is being read. A method that finds
/// something else than it wants throws an `EncodeError` with the path.
///
/// Arrays and lists of numbers stand for each other, and an array of no dims for a number. A
/// `TypedValue` reads as its literal does.
class Subtree {
 public:
  using Visit = FunctionRef<void(const Subtree&)>;

  /// `name` starts every path. It and the tree must outlive this.
  explicit Subtree(const Tree& tree, std::string_view name = {}, std::size_t node = 0);

  /// In a batch, plain numbers belong to all calls alike, and so cannot stand for a tensor's rows.
  void mark_as_batch() { is_batch_ = true; }

  const Structure& structure() const { return tree_.structure; }
  const TreeNode& node() const { return structure().nodes()[node_]; }
  // These two are null for anything else.
  const TypedValue* typed() const;
  const Composite* composite() const { return std::get_if<Composite>(leaf_); }

  bool is_none() const;
  bool to_bool() const;
  std::int64_t to_signed(std::int64_t least, std::int64_t most) const;
  std::uint64_t to_unsigned(std::uint64_t most) const;
  /// `most` bounds what is finite.
  double to_double(long double most) const;
  std::complex<double> to_complex(long double most) const;
  /// Of a str or bytes.
  std::string to_text(std::string_view expected) const;
  /// A dense tensor that is contiguous, and keeps its memory alive.
  Array to_array() const;
  Tree to_tree() const;
  /// Of an `Opaque` of that type.
  std::shared_ptr<void> to_object(const std::type_info& type) const;

  /// What a Same holds, or else this itself.
  void with_content(Visit visit) const;

  /// Of a list, tuple, deque, set, namedtuple or array.
  std::size_t item_count() const;
  void expect_items(std::size_t count) const;
  void for_each_item(Visit visit) const;

  /// Of a mapping, namedtuple or dataclass.
  void for_each_entry(Visit visit) const;
  /// Of an entry.
  void with_key(Visit visit) const;
  /// Of an entry: which of `names` its key is.
  std::size_t field_index(std::span<const std::string_view> names) const;

  [[noreturn]] void refuse(std::string_view expected) const;
  [[noreturn]] void refuse_missing(std::string_view field) const;

 private:
  Subtree(const Subtree& parent, std::size_t node, std::size_t position);

  const Array* array() const;
  /// Of a `TypedValue`: visits its literal, under the same path.
  void with_literal(Visit visit) const;
  bool is_sequence() const;
  bool is_in_batch() const { return parent_ != nullptr ? parent_->is_in_batch() : is_batch_; }
  void check_range(double number, long double most) const;
  /// None unless this is a number.
  Value number() const;
  Shape list_shape() const;
  void gather_numbers(ShapeView shape, std::vector<Value>& numbers) const;
  void for_each_child(Visit visit) const;
  std::string path() const;
  std::string found() const;

  const Tree& tree_;
  std::size_t node_;
  const Leaf* leaf_;  // Null for a container.
  const Subtree* parent_ = nullptr;
  std::string_view label_;  // The root's name, or a child's key if it has one.
  std::size_t position_ = 0;
  bool is_batch_ = false;  // Of the root.
  bool is_key_ = false;    // It is a key of `parent_`, in a tree of its own.
};

}  // namespace oxcart::detail
