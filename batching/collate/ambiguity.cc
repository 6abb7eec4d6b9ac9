#include "collate/ambiguity.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "oxcart/batching/known_records.h"

namespace oxcart {
namespace {

[[noreturn]] void refuse_as_ambiguous(std::string_view what) {
  throw BatchError(fmt::format("{} is ambiguous. {}", what, kUseEachOrSame));
}

bool is_not_plain(const Leaf& leaf) { return !std::holds_alternative<Value>(leaf); }

bool holds_only_plain_values(const Tree& tree, std::size_t index) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  return std::ranges::none_of(leaves_under(tree, index), is_not_plain) &&
         std::ranges::none_of(nodes.subspan(index, nodes[index].end - index),
                              [](const TreeNode& node) {
                                return node.kind == NodeKind::kEach || is_same_node(node);
                              });
}

// A str or an enum's member, as the fields of a record have.
bool is_field_name(std::string_view key) {
  ByteReader in(key);
  const auto tag = in.take<Tag>();
  return tag == Tag::kString ||
         (tag == Tag::kObject && std::ranges::count(in.take_string(), ':') > 1);
}

// As `dict(enumerate(labels))` and `dict(zip(texts, labels))` are. A lone key that equals a call's
// text is no sign: any caller may send the word "ok".
bool is_keyed_by_call(std::span<const TreeNode> nodes, std::size_t index, IsFromCall is_from_call) {
  const auto all_keys = [&](const auto& holds) {
    for (std::size_t child = index + 1; child < nodes[index].end; child = nodes[child].end) {
      if (!holds(nodes[child].key)) return false;
    }
    return true;
  };
  return all_keys([](std::string_view key) { return !is_field_name(key); }) ||
         (is_from_call && nodes[index].arity > 1 &&
          all_keys([&](std::string_view key) { return is_from_call(describe_key(key)); }));
}

bool is_list(const TreeNode& node) {
  return node.kind == NodeKind::kList || node.type_name == "collections:deque";
}

// As a tuple is: it may hold items, or the fields of a record.
bool may_be_record(const TreeNode& node) { return !has_keys(node.kind) && !is_list(node); }

bool may_hold_items(std::span<const TreeNode> nodes, std::size_t index, IsFromCall is_from_call) {
  const TreeNode& node = nodes[index];
  if (!has_keys(node.kind)) return node.type_name != "torch:Size";
  return node.arity > 0 && node.kind != NodeKind::kNamedTuple &&
         node.kind != NodeKind::kDataclass && is_keyed_by_call(nodes, index, is_from_call);
}

// Equal for the subtrees that one expression might give. Nothing for None, which any might.
std::optional<std::size_t> sort_of(const Tree& tree, const TreeNode& node) {
  if (node.kind != NodeKind::kLeaf) {
    return std::variant_size_v<Value> + static_cast<std::size_t>(node.kind);
  }
  const auto& value = std::get<Value>(tree.leaves[node.first_leaf]);
  if (std::holds_alternative<std::monostate>(value)) return std::nullopt;
  return number_type(value) || std::holds_alternative<BigInt>(value) ? 0 : value.index();
}

// Of a tuple of plain values: `("ok", 3)` is a record, and `(0, 0)` gives nothing away.
bool holds_like_items(const Tree& tree, std::size_t index) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  std::optional<std::size_t> common;
  for (std::size_t child = index + 1; child < nodes[index].end; child = nodes[child].end) {
    const std::optional<std::size_t> sort = sort_of(tree, nodes[child]);
    if (sort && common && sort != common) return false;
    if (sort) common = sort;
  }
  const std::span<const Leaf> leaves = leaves_under(tree, index);
  return nodes[index].arity == 1 || std::ranges::any_of(leaves, [&](const Leaf& leaf) {
           return !identical(std::get<Value>(leaf), std::get<Value>(leaves.front()));
         });
}

const Array* first_array_under(const Tree& tree, std::size_t node) {
  const std::span<const Leaf> leaves = leaves_under(tree, node);
  const auto found = std::ranges::find_if(leaves, is_not_plain);
  return found != leaves.end() ? std::get_if<Array>(&*found) : nullptr;
}

// Whether `b` is a slice of the array that `a` is one of, along the dim that is outermost in
// memory.
bool is_later_row(const Array& a, const Array& b) {
  const bool share_memory = a.buffer ? b.buffer && a.buffer.data() == b.buffer.data()
                                     : a.numpy_base != nullptr && a.numpy_base == b.numpy_base;
  if (!share_memory || a.sizes != b.sizes || a.nbytes() == 0) return false;
  std::int64_t extent = a.dtype.itemsize;
  for (std::int64_t dim = 0; dim < a.rank(); ++dim) {
    extent += (a.sizes[dim] - 1) * std::abs(a.strides[dim]);
  }
  return b.data - a.data >= extent;
}

// `list(x)` has an array for each call. If `x` is square, they have the length to be split again.
bool holds_rows_of_one_array(const Tree& tree, std::size_t index) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  const Array* previous = nullptr;
  for (std::size_t child = index + 1; child < nodes[index].end; child = nodes[child].end) {
    if (nodes[child].kind == NodeKind::kEach || is_same_node(nodes[child])) return false;
    const Array* array = first_array_under(tree, child);
    if (array == nullptr || (previous != nullptr && !is_later_row(*previous, *array))) return false;
    previous = array;
  }
  return true;
}

// As `(x, *texts)` and `[{"text": text, "row": row}, ...]` do, whatever else is in them.
bool holds_text_of_each_call(const Tree& tree, std::size_t index, std::size_t calls,
                             IsFromCall is_from_call) {
  const std::span<const TreeNode> nodes = tree.structure.nodes();
  if (!is_from_call || calls < 2 || nodes[index].arity < calls || has_keys(nodes[index].kind)) {
    return false;
  }
  const auto holds_text = [&](std::size_t child) {
    for (std::size_t at = child; at < nodes[child].end;) {
      const TreeNode& node = nodes[at];
      at = node.kind == NodeKind::kEach || is_same_node(node) ? node.end : at + 1;
      if (node.kind != NodeKind::kLeaf) continue;
      const auto* text =
          std::get_if<std::string>(std::get_if<Value>(&tree.leaves[node.first_leaf]));
      if (text != nullptr && is_from_call(*text)) return true;
    }
    return false;
  };
  std::size_t count = 0;
  for (std::size_t child = index + 1; child < nodes[index].end; child = nodes[child].end) {
    if (holds_text(child)) ++count;
  }
  return count >= calls;
}

std::string collection_name(const TreeNode& node) {
  if (has_keys(node.kind)) return "a dict that may be keyed by call";
  if (has_type(node.kind)) return fmt::format("a {}", node.type_name);
  return node.kind == NodeKind::kList ? "a list" : "a tuple";
}

}  // namespace

void check_unambiguous(const Tree& result, std::size_t node, std::int64_t rows, std::size_t calls,
                       IsFromCall is_from_call, KnownRecords* records) {
  const std::span<const TreeNode> nodes = result.structure.nodes();
  if (nodes[node].kind == NodeKind::kLeaf) {
    const auto* value = std::get_if<Value>(&result.leaves[nodes[node].first_leaf]);
    const auto* typed = std::get_if<TypedValue>(value);
    if (typed != nullptr && typed->is_set()) refuse_as_ambiguous("a set");
    if (std::get_if<Pickled>(value) != nullptr) refuse_as_ambiguous(describe(*value));
    return;
  }

  const std::size_t length = nodes[node].arity;
  const auto refuse = [&](std::string_view contents) {
    refuse_as_ambiguous(fmt::format("{}, with {},", collection_name(nodes[node]), contents));
  };
  // `return loss, accuracy` is too common to refuse at any length. What is built by call has the
  // length of every batch, so one batch of another length shows that it is a record.
  const auto refuse_unless_record = [&](bool has_batchs_length, std::string_view contents) {
    std::string path = result.structure.node_path(node);
    if (!has_batchs_length) {
      if (records != nullptr) records->add(std::move(path), length);
    } else if (records == nullptr || !records->contains(std::move(path), length)) {
      refuse(contents);
    }
  };
  if (holds_only_plain_values(result, node)) {
    if (!may_hold_items(nodes, node, is_from_call)) return;
    if (!may_be_record(nodes[node])) refuse("no arrays in it");
    if (holds_like_items(result, node)) {
      refuse_unless_record(length == calls || std::cmp_equal(length, rows),
                           "a value for each call or row");
    }
  } else if (length > 1 && holds_rows_of_one_array(result, node) &&
             may_hold_items(nodes, node, is_from_call)) {
    refuse_unless_record(std::cmp_equal(length, rows), "the rows of one array in it");
  }
  if (holds_text_of_each_call(result, node, calls, is_from_call)) refuse("the calls' texts in it");
}

}  // namespace oxcart
