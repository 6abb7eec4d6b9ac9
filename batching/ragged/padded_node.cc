#include "ragged/padded_node.h"

#include <algorithm>
#include <string>
#include <utility>

namespace oxcart {
namespace {

constexpr std::string_view kTypeName = "oxcart:Padded";
constexpr std::size_t kArity = 3;

std::string to_context(const Raggedness& form) {
  std::string out;
  put(out, Tag::kTuple);
  put_count(out, 3);
  put_value(out, form.batch_dim);
  put_value(out, form.side == Side::kLeft);
  put(out, Tag::kTuple);
  put_count(out, form.dims.size());
  for (const std::int64_t dim : form.dims) put_value(out, dim);
  return out;
}

Raggedness from_context(std::string_view context) {
  ByteReader in(context);
  const auto after = [&in](Tag tag) -> ByteReader& {
    if (in.take<Tag>() != tag) throw_malformed("a Padded does not say how it is padded");
    return in;
  };
  after(Tag::kTuple).take_count();
  Raggedness form;
  form.batch_dim = after(Tag::kInt).take<std::int64_t>();
  form.side = after(Tag::kBool).take<std::uint8_t>() != 0 ? Side::kLeft : Side::kRight;
  form.dims.resize(after(Tag::kTuple).take_length());
  for (std::int64_t& dim : form.dims) dim = after(Tag::kInt).take<std::int64_t>();
  return form;
}

}  // namespace

bool is_padded_node(const TreeNode& node, const Structure& structure) {
  if (node.kind != NodeKind::kCustomList || node.type_name != kTypeName) return false;
  const std::span<const TreeNode> children(&node + 1, structure.nodes().data() + node.end);
  return node.arity == kArity && children.size() == kArity &&
         std::ranges::all_of(children,
                             [](const TreeNode& child) { return child.kind == NodeKind::kLeaf; });
}

void open_padded_node(TreeBuilder& out, const Raggedness& form) {
  out.open(NodeKind::kCustomList, kArity, kTypeName, to_context(form));
}

Raggedness form_of_padded_node(const TreeNode& node) { return from_context(node.context); }

void add_padded_node(TreeBuilder& out, Array data, Array mask, const RaggedLayout& layout) {
  open_padded_node(out, layout.form);
  out.leaf(std::move(data));
  out.leaf(std::move(mask));
  out.leaf(layout.sizes_array());
}

RaggedLayout layout_of_padded_node(const TreeNode& node, const Tree& tree) {
  const auto* data = std::get_if<Array>(&tree.leaves[node.first_leaf + kPaddedData]);
  const auto* sizes = std::get_if<Array>(&tree.leaves[node.first_leaf + kPaddedSizes]);
  if (data == nullptr || sizes == nullptr) throw BatchError("a Padded must hold dense tensors");
  return RaggedLayout::of(data->sizes, *sizes, from_context(node.context));
}

}  // namespace oxcart
