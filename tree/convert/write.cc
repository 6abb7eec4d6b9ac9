#include "oxcart/tree/detail/write.h"

#include <utility>

namespace oxcart::detail {

Value unsigned_value(std::uint64_t number) {
  if (std::in_range<std::int64_t>(number)) return static_cast<std::int64_t>(number);
  BigInt large;
  put(large.bytes, number);
  large.bytes.push_back('\0');  // The sign.
  return large;
}

void Converter<Array>::write(TreeBuilder& out, const Array& array) {
  out.leaf(array.dtype == DType() ? Leaf() : Leaf(array));
}

void write_tree(TreeBuilder& out, const Tree& tree) {
  check_leaves(tree);
  out.copy(tree, 0);
}

std::string key_literal(const Tree& key) {
  std::string literal;
  for (const TreeNode& node : key.structure.nodes()) {
    const Value* value =
        node.kind == NodeKind::kLeaf ? std::get_if<Value>(&key.leaves[node.first_leaf]) : nullptr;
    if (value != nullptr) {
      put_value(literal, *value);
    } else if (node.kind == NodeKind::kTuple) {
      put(literal, Tag::kTuple);
      put_count(literal, node.arity);
    } else {
      throw EncodeError("a key must be a plain value, or a tuple of them");
    }
  }
  return literal;
}

}  // namespace oxcart::detail
