// Walks containers, and words the errors. Leaves are read in subtree_leaves.cc.

#include "oxcart/tree/detail/subtree.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace oxcart::detail {
namespace {

// An array with no elements can claim any number of rows, each of which would take memory.
constexpr std::size_t kMostEmptyRows = std::size_t{1} << 22;

const Leaf* leaf_at(const Tree& tree, std::size_t index) {
  const TreeNode& node = tree.structure.nodes()[index];
  return node.kind == NodeKind::kLeaf ? &tree.leaves[node.first_leaf] : nullptr;
}

bool has_too_many_empty_rows(const Array& array) {
  if (array.nbytes() > 0) return false;
  std::size_t rows = 1;
  for (const std::int64_t size : array.sizes) {
    rows *= size;
    if (rows > kMostEmptyRows) return true;
  }
  return false;
}

void add_literal(TreeBuilder& out, ByteReader& in, std::size_t depth) {
  const auto tag = in.take<Tag>();
  if (tag < Tag::kTuple || tag > Tag::kDict) return out.leaf(take_value(tag, in));
  if (depth == kMaxDepth) throw_malformed("a literal is too deep");
  const std::uint64_t length = in.take_length();
  out.open(tag == Tag::kDict   ? NodeKind::kDict
           : tag == Tag::kList ? NodeKind::kList
                               : NodeKind::kTuple,
           length);
  for (std::uint64_t i = 0; i < length; ++i) {
    if (tag == Tag::kDict) {
      std::string key;
      put_value(key, take_value(in.take<Tag>(), in));
      out.key(key);
    }
    add_literal(out, in, depth + 1);
  }
}

Tree tree_of_literal(std::string_view literal) {
  TreeBuilder out;
  ByteReader in(literal);
  add_literal(out, in, 0);
  return std::move(out).finish();
}

}  // namespace

Subtree::Subtree(const Tree& tree, std::string_view name, std::size_t node)
    : tree_(tree), node_(node), leaf_((check_leaves(tree), leaf_at(tree, node))), label_(name) {}

Subtree::Subtree(const Subtree& parent, std::size_t node, std::size_t position)
    : tree_(parent.tree_),
      node_(node),
      leaf_(leaf_at(tree_, node)),
      parent_(&parent),
      label_(node == parent.node_ ? std::string_view() : this->node().key),
      position_(position) {}

std::shared_ptr<void> Subtree::to_object(const std::type_info& type) const {
  const auto* const opaque = std::get_if<Opaque>(std::get_if<Value>(leaf_));
  if (opaque == nullptr || *opaque->type != type) refuse("the type of object that its state holds");
  return opaque->object;
}

Tree Subtree::to_tree() const {
  if (leaf_ != nullptr) {
    const bool is_row = leaf_ != leaf_at(tree_, node_);  // A row does not own its memory.
    return {{}, {is_row ? clone(*leaf_) : *leaf_}};
  }
  TreeBuilder out;
  out.copy(tree_, node_);
  return std::move(out).finish();
}

// One whose literal is a `TypedValue` in turn counts as none, so that reading never goes deep.
const TypedValue* Subtree::typed() const {
  const auto* typed = std::get_if<TypedValue>(std::get_if<Value>(leaf_));
  const bool is_nested =
      typed != nullptr && typed->literal.starts_with(static_cast<char>(Tag::kObject));
  return is_nested ? nullptr : typed;
}

void Subtree::with_literal(Visit visit) const {
  const Tree literal = tree_of_literal(typed()->literal);
  Subtree root(literal, label_);
  root.parent_ = parent_;
  root.position_ = position_;
  root.is_batch_ = is_batch_;
  root.is_key_ = is_key_;
  visit(root);
}

void Subtree::with_content(Visit visit) const {
  is_same_node(node()) ? for_each_child(visit) : visit(*this);
}

bool Subtree::is_sequence() const {
  if (leaf_ != nullptr) return array() != nullptr && array()->rank() > 0;
  return !has_keys(node().kind) || node().kind == NodeKind::kNamedTuple;
}

std::size_t Subtree::item_count() const {
  if (!is_sequence()) refuse("a list");
  if (leaf_ == nullptr) return node().arity;
  if (has_too_many_empty_rows(*array())) refuse("a list of fewer empty rows");
  return array()->sizes[0];
}

void Subtree::expect_items(std::size_t count) const {
  if (!is_sequence() || item_count() != count) refuse(fmt::format("a tuple of {}", count));
}

void Subtree::for_each_item(Visit visit) const {
  if (typed() != nullptr) {
    return with_literal([visit](const Subtree& literal) { literal.for_each_item(visit); });
  }
  const std::size_t count = item_count();
  if (leaf_ == nullptr) return for_each_child(visit);
  for (std::size_t position = 0; position < count; ++position) {
    const Leaf row = array()->select(0, static_cast<std::int64_t>(position));
    Subtree item(*this, node_, position);
    item.leaf_ = &row;
    visit(item);
  }
}

void Subtree::for_each_entry(Visit visit) const {
  if (typed() != nullptr) {
    return with_literal([visit](const Subtree& literal) { literal.for_each_entry(visit); });
  }
  if (!has_keys(node().kind)) refuse("a dict");
  for_each_child([visit](const Subtree& entry) {
    const auto* array = std::get_if<Array>(entry.leaf_);
    if (array == nullptr || array->kind != ArrayKind::kBatchSize) visit(entry);
  });
}

void Subtree::for_each_child(Visit visit) const {
  const std::span<const TreeNode> nodes = tree_.structure.nodes();
  std::size_t position = 0;
  for (std::size_t child = node_ + 1; child < nodes[node_].end; child = nodes[child].end) {
    visit(Subtree(*this, child, position++));
  }
}

void Subtree::with_key(Visit visit) const {
  const Tree key = tree_of_literal(label_);
  Subtree root(key);
  root.parent_ = parent_;
  root.is_key_ = true;
  visit(root);
}

std::size_t Subtree::field_index(std::span<const std::string_view> names) const {
  ByteReader in(label_);
  const auto tag = in.take<Tag>();
  auto name = names.end();
  if (tag == Tag::kString) name = std::ranges::find(names, in.take_string());
  if (tag == Tag::kObject) name = std::ranges::find(names, describe_key(label_));
  if (name != names.end()) return name - names.begin();
  throw EncodeError(
      fmt::format("{} is none of the fields '{}'", quote_path(path()), fmt::join(names, "', '")));
}

void Subtree::refuse(std::string_view expected) const {
  throw EncodeError(fmt::format("{} must be {}, not {}", quote_path(path()), expected, found()));
}

void Subtree::refuse_missing(std::string_view field) const {
  throw EncodeError(fmt::format("{} lacks the field '{}'", quote_path(path()), field));
}

std::string Subtree::path() const {
  if (parent_ == nullptr) return std::string(label_);
  return child_path(parent_->path(), is_key_ ? string_literal("<key>") : label_, position_);
}

std::string Subtree::found() const {
  if (leaf_ != nullptr) return describe(*leaf_);
  const TreeNode& container = node();
  if (has_type(container.kind)) return fmt::format("a {}", container.type_name);
  if (has_keys(container.kind)) return "a dict";
  return fmt::format("{} of {}",
                     container.kind == NodeKind::kEach    ? "an Each"
                     : container.kind == NodeKind::kTuple ? "a tuple"
                                                          : "a list",
                     container.arity);
}

}  // namespace oxcart::detail
