#include "codec/decoder.h"

#include <fmt/format.h>

#include <memory>
#include <span>
#include <utility>

#include "codec/format.h"
#include "oxcart/tree/detail/bytes.h"

namespace oxcart {
namespace {

Buffer copy_to_buffer(std::string_view bytes) {
  Buffer buffer = Buffer::allocate(bytes.size());
  bytes.copy(buffer.data(), bytes.size());
  return buffer;
}

class LeafReader {
 public:
  LeafReader(const rpc::Message& message, SmallArrays small, std::size_t max_parts)
      : in_(message.body), blocks_(message.blocks), small_(small), max_parts_(max_parts) {}

  Leaf take_leaf() {
    const auto tag = in_.take<Tag>();
    if (tag == Tag::kArray) return take_array();
    if (tag == Tag::kComposite) return take_composite();
    if (tag == Tag::kFailure) throw_malformed("an exception is not a leaf");
    return take_value(tag, in_);
  }

  bool at_end() const { return in_.left() == 0 && blocks_.empty(); }

 private:
  static constexpr std::uint64_t kMaxFixedParts = 3;

  Array take_array() {
    const auto kind = in_.take<ArrayKind>();
    DType dtype = take_dtype();
    const Shape sizes = take_shape();
    if (kind > ArrayKind::kBatchSize || (kind == ArrayKind::kNumpyScalar && !sizes.empty()) ||
        (kind == ArrayKind::kBatchSize && (sizes.empty() || sizes.back() != 0))) {
      throw_malformed("an array's kind is unknown, or at odds with its shape");
    }
    const std::size_t nbytes = checked_nbytes(sizes, dtype.itemsize);
    if (nbytes >= kSmallestBlock) {
      if (blocks_.empty() || blocks_.front().size != nbytes) {
        throw_malformed("an array's block is missing, or has another size");
      }
      const rpc::Block& block = blocks_.front();
      blocks_ = blocks_.subspan(1);
      return Array::in(kind, std::move(dtype), sizes, {block.data, block.size});
    }
    const std::string_view bytes = in_.take_bytes(nbytes);
    if (small_ == SmallArrays::kBorrowed) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): `sizes` bounds it.
      return Array::over(kind, std::move(dtype), sizes, bytes.data());
    }
    return Array::in(kind, std::move(dtype), sizes, copy_to_buffer(bytes));
  }

  DType take_dtype() {
    const auto code = in_.take<std::uint8_t>();
    if (code == kNumpyOnlyDType) {
      DType dtype;
      dtype.numpy = in_.take_string();
      dtype.itemsize = static_cast<std::int64_t>(in_.take_count());
      if (dtype.numpy.empty()) throw_malformed("a dtype has no description");
      return dtype;
    }
    std::optional<DType> dtype = DType::of_code(code);
    if (!dtype) throw EncodeError(fmt::format("no dense dtype has the number {}", code));
    return std::move(*dtype);
  }

  Shape take_shape() {
    const std::uint64_t rank = in_.take_count();
    if (rank > kMaxRank) throw_malformed("an array has too many dims");
    Shape sizes(rank);
    for (std::int64_t& size : sizes) size = static_cast<std::int64_t>(in_.take_count());
    return sizes;
  }

  Composite take_composite() {
    Composite composite;
    composite.kind = in_.take<CompositeKind>();
    if (composite.kind > CompositeKind::kQuantized) throw_malformed("a tensor's layout is unknown");
    composite.coalesced = in_.take<std::uint8_t>() != 0;
    composite.sizes = take_shape();
    const std::uint64_t parts = in_.take_length();
    if (composite.kind == CompositeKind::kNested) {
      check_leaf_count(parts_ += parts, max_parts_);
    } else if (parts > kMaxFixedParts) {
      throw_malformed("a tensor has too many parts");
    }
    for (std::uint64_t i = 0; i < parts; ++i) composite.parts.push_back(take_array());
    return composite;
  }

  ByteReader in_;
  std::span<const rpc::Block> blocks_;
  SmallArrays small_;
  std::size_t max_parts_;
  std::size_t parts_ = 0;  // Of nested tensors.
};

}  // namespace

Tree decode(const rpc::Message& message, const DecodeRules& rules, SmallArrays small) {
  Tree tree{Structure::parse(*message.schema, rules.max_leaves), {}};
  if (tree.structure.depth() > rules.max_depth) {
    throw EncodeError(fmt::format("a tree is {} deep, and the receiver's max_depth is {}",
                                  tree.structure.depth(), rules.max_depth));
  }
  if (tree.structure.leaf_count() > message.body.size()) throw_malformed("leaves are missing");
  tree.leaves.reserve(tree.structure.leaf_count());
  LeafReader reader(message, small, rules.max_leaves);
  for (std::size_t i = 0; i < tree.structure.leaf_count(); ++i) {
    const Leaf& leaf = tree.leaves.emplace_back(reader.take_leaf());
    if (!rules.allow_pickle && std::get_if<Pickled>(std::get_if<Value>(&leaf)) != nullptr) {
      throw EncodeError(
          fmt::format("the receiver refused {} at {}: both peers need allow_pickle=True",
                      describe(leaf), quote_path(tree.structure.leaf_path(i))));
    }
  }
  if (!reader.at_end()) throw_malformed("data follows its last leaf");
  return tree;
}

Tree decode_arguments(const rpc::Message& message, const DecodeRules& rules, SmallArrays small) {
  Tree tree = decode(message, rules, small);
  if (tree.structure.nodes().front().kind != NodeKind::kArguments) {
    throw_malformed("a call does not hold arguments");
  }
  return tree;
}

}  // namespace oxcart
