#include "oxcart/tree/detail/write.h"

#include <utility>

#include "oxcart/batching/padding.h"
#include "oxcart/tree/torch_bridge.h"
#include "ragged/padded_node.h"

namespace oxcart::detail {

Value unsigned_value(std::uint64_t number) {
  if (std::in_range<std::int64_t>(number)) return static_cast<std::int64_t>(number);
  BigInt large;
  put(large.bytes, number);
  large.bytes.push_back('\0');  // The sign.
  return large;
}

void write_tensor(TreeBuilder& out, const at::TensorBase& tensor) {
  if (!tensor.defined()) return out.leaf(Value());
  if (tensor.is_quantized()) throw EncodeError("only Python can encode a quantized tensor");
  if (tensor.is_nested() || tensor.layout() != c10::kStrided) return out.leaf(composite_of(tensor));
  out.leaf(array_of(tensor));
}

void write_padded(TreeBuilder& out, const Padded& padded) {
  open_padded_node(out, padded.form);
  for (const at::Tensor& part : {padded.data, padded.mask, padded.sizes}) write_tensor(out, part);
}

void write_tree(TreeBuilder& out, const Tree& tree) {
  check_leaves(tree);
  out.copy(tree, 0);
}

std::string key_literal(const Tree& key) {
  std::string literal;
  for (const Node& node : key.structure.nodes()) {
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
