// The tree decoder, and what a server does with a call before its handler sees it.

#include <array>
#include <map>
#include <numeric>
#include <variant>
#include <vector>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/batching/ragged_items.h"
#include "oxcart/batching/splitter.h"
#include "oxcart/rpc/error.h"
#include "oxcart/tree/convert.h"
#include "serving/binder.h"
#include "tree_input.h"

namespace oxcart::fuzz {
namespace {

using namespace std::string_view_literals;

constexpr DecodeRules kLax{.allow_pickle = true};
constexpr DecodeRules kStrict{.max_depth = 3, .max_leaves = 6};

// The input itself may differ from the encoding, since counts and bools have several spellings.
void check_round_trip(const Tree& tree, const rpc::Message& source, SmallArrays small) {
  Encoder encoder(kMaxMessageBytes);
  const rpc::Payload first = encoder.encode(tree);
  require(first.schema == *source.schema, "the schema is kept");
  require(first.body.size() <= source.body.size(), "the encoder's spelling is the shortest");
  const auto is_view_of = [](std::string_view view, const rpc::Block& block) {
    return view.data() == block.data.get() && view.size() == block.size;
  };
  require(std::ranges::equal(first.blocks, source.blocks, is_view_of), "blocks are not copied");

  rpc::Message message = make_message(first.schema, first.body);
  message.blocks = source.blocks;
  const Tree again = decode(message, kLax, small);
  const rpc::Payload second = encoder.encode(again);
  require(second.schema == *message.schema && second.body == message.body &&
              std::ranges::equal(second.blocks, source.blocks, is_view_of),
          "a second trip changes nothing");
}

void check_structure(const Structure& structure) {
  constexpr std::size_t kMostPaths = 8;  // Each takes linear time.
  const std::size_t leaves = structure.leaf_count();
  for (std::size_t i = 0; i < leaves; i += leaves / kMostPaths + 1) structure.leaf_path(i);
  for (const TreeNode& node : structure.nodes()) {
    if (!node.key.empty()) describe_key(node.key);
  }
  std::vector<bool> seen(leaves);
  for (const std::size_t leaf : structure.sorted_leaves()) seen.at(leaf) = true;
  require(structure.sorted_leaves().size() == leaves && std::ranges::count(seen, false) == 0,
          "sorting keeps every leaf");

  // {"x": leaf, "y": [leaf]}
  static const Structure other = Structure::parse("\5\2\3\6\1x\0\3\6\1y\1\1\0"sv);
  require(structure.matches(other) == (structure.difference(other) == "nowhere") &&
              other.matches(structure) == (other.difference(structure) == "nowhere"),
          "structures that do not match differ somewhere");
}

void open_leaf(const Leaf& leaf) {
  describe(leaf);
  try {
    if (std::holds_alternative<Array>(leaf)) {
      const auto array = from_tree<Array>({{}, {leaf}});
      require(array.is_contiguous() && array.nbytes() <= array.buffer.size(),
              "an array fits its buffer");
    } else if (std::get_if<TypedValue>(std::get_if<Value>(&leaf)) != nullptr) {
      from_tree<std::variant<double, std::string, std::vector<int>, std::map<std::string, int>>>(
          {{}, {leaf}});
    }
  } catch (const EncodeError&) {
    return;
  }
}

// A handler may return what it was sent, as one that forwards another peer's answer does.
void split(const Tree& result) {
  try {
    const Splitter splitter(result, JoinMode::kCat, 2, 2, [](std::string_view) { return true; });
    check_leaves(splitter.share(1, 1, 1).tree);
  } catch (const std::exception&) {
    return;  // It fails the batch's calls.
  }
}

// The steps of `BatchedFunction::accept`.
void admit(Tree arguments, JoinMode mode, ValueMode values, bool pads) {
  const std::string name = "f";
  const Signature signature{{{.name = "x"}, {.name = "y", .required = false, .fallback = 1.5}}};
  Batching batching;
  batching.values.fallback = values;
  if (pads) batching.pad["x"].multiple_of = {8};
  const Join join{mode, 0};
  std::shared_ptr<const Binding> binding;
  try {
    binding = Binder(name, signature, batching).bind(arguments);
    const std::int64_t rows = count_rows(arguments, join, binding->rules);
    measure(arguments, join, binding->rules).positions();
    check_spread(arguments, rows, 8);
  } catch (const rpc::Error&) {
    return;
  } catch (const EncodeError&) {
    return;
  } catch (const BatchError&) {
    return;
  }
  fingerprint(arguments, join, binding->rules);  // Nothing catches for it in a server.
}

void run(Input in) {
  const std::uint8_t choices = in.byte();
  const auto chosen = [choices](int bit) { return (choices >> bit & 1) != 0; };
  rpc::Message message;
  const DecodeRules& rules = chosen(0) ? kStrict : kLax;
  Tree tree;
  try {
    message = message_for(choices, in);
    tree = decode(message, rules, chosen(1) ? SmallArrays::kBorrowed : SmallArrays::kCopied);
  } catch (const EncodeError&) {
    return;
  }
  require(tree.leaves.size() <= rules.max_leaves && tree.structure.depth() <= rules.max_depth,
          "a tree is within the receiver's limits");
  check_round_trip(tree, message, chosen(1) ? SmallArrays::kCopied : SmallArrays::kBorrowed);
  check_structure(tree.structure);
  for (const Leaf& leaf : tree.leaves) open_leaf(leaf);
  split(tree);
  if (tree.structure.nodes().front().kind != NodeKind::kArguments) return;
  constexpr std::array kValueModes{ValueMode::kMatch, ValueMode::kEach, ValueMode::kStack};
  admit(std::move(tree), chosen(2) ? JoinMode::kCat : JoinMode::kStack,
        kValueModes.at(choices / 16 % kValueModes.size()), chosen(3));
}

std::vector<Leaf> seed_leaves() {
  const auto counting = [](ShapeView sizes) {
    Array array = Array::zeros<std::int64_t>(sizes);
    const std::span<std::int64_t> elements = array.elements<std::int64_t>();
    std::iota(elements.begin(), elements.end(), 0);
    return array;
  };
  const Array two = counting({2});
  return {Value(),
          Value(true),
          Value(std::int64_t{-2}),
          Value(BigInt{"\1\2"}),
          Value(1.5),
          Value(std::complex(1.0, -2.0)),
          Value(std::string("h\xc3\xa9")),
          Value(Bytes{"\xff"}),
          Value(Pickled{"T", "p"}),
          Value(TypedValue{"m:E:A", int_literal(1)}),
          Value(TypedValue{"builtins:set", "\x11\1" + int_literal(1)}),
          Value(TypedValue{"builtins:slice", "\x12\1" + string_literal("stop") + int_literal(1)}),
          Array::of<float>({0, 1, 2, 0, 1, 2, 0, 1}, {2, 4}),
          counting({2048}),
          Array::over(ArrayKind::kNumpy, {ElementType::kUndefined, 2, "|S2"}, {2}, "abcd"),
          Array::over(ArrayKind::kNumpyScalar, DType::of(ElementType::kInt32), {}, "abcd"),
          Array::over(ArrayKind::kBatchSize, DType::of(ElementType::kUInt8), {2, 0}, ""),
          Composite{CompositeKind::kCoo, true, {2}, {counting({1, 2}), two}},
          Composite{CompositeKind::kCoo, false, {2, 3}, {counting({1, 2}), counting({2, 3})}},
          Composite{CompositeKind::kCoo, true, {2, 4}, {counting({2, 0}), counting({0})}},
          Composite{CompositeKind::kCsr, false, {2, 2}, {counting({3}), two, two}},
          Composite{CompositeKind::kNested, false, {}, {two, counting({3})}},
          Composite{CompositeKind::kJagged, false, {1}, {counting({1}), two}}};
}

// A call whose argument is `leaf`, a Same of it, or a container that holds it twice.
Tree seed_call(const Leaf& leaf, NodeKind container) {
  TreeBuilder out;
  out.open(NodeKind::kArguments, 1);
  out.key(container == NodeKind::kLeaf ? int_literal(0) : string_literal("x"));
  if (container == NodeKind::kCustomList) {
    out.open(container, 1, kSameTypeName);
  } else if (container != NodeKind::kLeaf) {
    std::string member;
    put_value(member, TypedValue{"m:E:Y", string_literal("y")});
    out.open(container, 2, "m:C", int_literal(1));
    if (has_keys(container)) out.key(container == NodeKind::kDict ? member : string_literal("y"));
    out.leaf(Leaf(leaf));
    if (has_keys(container)) out.key(string_literal("x"));
  }
  out.leaf(Leaf(leaf));
  return std::move(out).finish();
}

std::vector<std::string> seeds() {
  std::vector<std::string> inputs = recipe_seeds();
  for (const Leaf& leaf : seed_leaves()) {
    for (const NodeKind container : {NodeKind::kLeaf, NodeKind::kList, NodeKind::kCustomList,
                                     NodeKind::kDict, NodeKind::kDataclass}) {
      // Any choices but strict rules.
      inputs.push_back(
          input_for(seed_call(leaf, container), inputs.size() * 14 % kCompositeChoices));
    }
  }
  return inputs;
}

}  // namespace
}  // namespace oxcart::fuzz

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  oxcart::fuzz::plant(oxcart::fuzz::seeds(), *argc, *argv);
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  oxcart::fuzz::run({data, size});
  return 0;
}
