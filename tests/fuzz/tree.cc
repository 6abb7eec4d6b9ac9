// The tree decoder, and what a server does with a call before its handler sees it.
// An input is a byte of choices, then a schema, a body and blocks with separators between them.
// A block is a `u32` size and a pattern that fills it, so that inputs stay short.
// With the highest choices, the rest is a recipe for one composite tensor instead.

#include <ATen/core/Tensor.h>
#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/arange.h>

#include <array>
#include <map>
#include <new>
#include <variant>
#include <vector>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/batching/ragged_items.h"
#include "oxcart/batching/splitter.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/recycling.h"
#include "oxcart/tree/convert.h"
#include "oxcart/tree/torch_bridge.h"
#include "serving/binder.h"
#include "support.h"

namespace oxcart::fuzz {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kSeparator = "\xfe|~";
constexpr std::uint8_t kCompositeChoices = 192;
constexpr std::size_t kMostBlocks = 4;
constexpr std::size_t kLargestBlock = 4 * kSmallestBlock;
constexpr std::uint64_t kMaxMessageBytes = 1 << 30;
constexpr DecodeRules kLax{.allow_pickle = true};
constexpr DecodeRules kStrict{.max_depth = 3, .max_leaves = 6};

// Each buffer has its exact size, so that the sanitizer sees any overrun.
rpc::Message make_message(std::string_view schema, std::string_view body) {
  rpc::Message message;
  message.schema = std::make_shared<const std::string>(schema);
  message.storage = rpc::recycled_storage(body.size());
  message.body = {message.storage.get(), body.copy(message.storage.get(), body.size())};
  return message;
}

rpc::Block make_block(std::size_t size, std::string_view pattern) {
  constexpr std::align_val_t kAlignment{64};
  const std::shared_ptr<char> data(static_cast<char*>(operator new(size, kAlignment)),
                                   [](char* memory) { operator delete(memory, kAlignment); });
  if (pattern.empty()) pattern = std::string_view("\0", 1);
  for (std::size_t done = pattern.copy(data.get(), size); done < size; done *= 2) {
    std::memcpy(data.get() + done, data.get(), std::min(done, size - done));
  }
  return {data, size};
}

rpc::Message take_message(Input& in) {
  const std::string_view schema = in.take_until(kSeparator);
  rpc::Message message = make_message(schema, in.take_until(kSeparator));
  while (!in.empty() && message.blocks.size() < kMostBlocks) {
    Input block(in.take_until(kSeparator));
    const std::size_t size = block.take<std::uint32_t>() % (kLargestBlock + 1);
    message.blocks.push_back(make_block(size, block.rest()));
  }
  return message;
}

// Mostly small, and now and then close to a power of two.
Shape take_shape(Input& in) {
  Shape sizes(in.byte() % 6);
  for (std::int64_t& size : sizes) {
    const std::uint8_t code = in.byte();
    size = code < 192 ? code % 6 : (std::int64_t{1} << code % 63) - in.byte() % 2;
  }
  return sizes;
}

// A composite with a few small numbers in each part. Mutated bytes seldom get far into torch's
// validation, which gives no coverage, since a new shape or dtype needs new data to match.
rpc::Message take_composite(Input& in) {
  constexpr std::size_t kLargestPart = 1024;
  std::string body;
  put(body, Tag::kComposite);
  const auto put_shape = [&body](const Shape& sizes) {
    put_count(body, sizes.size());
    for (const std::int64_t size : sizes) put_count(body, size);
  };
  const auto kind = static_cast<CompositeKind>(in.byte() % 6);
  put(body, kind);
  put(body, in.byte() % 2 == 1);
  put_shape(take_shape(in));
  const int parts = kind == CompositeKind::kNested ? in.byte() % 4
                    : kind == CompositeKind::kCoo  ? 2
                                                   : 3;
  put_count(body, parts);
  for (int part = 0; part < parts; ++part) {
    const std::uint8_t code = in.byte();
    const auto scalar = code < static_cast<int>(c10::ScalarType::Undefined)
                            ? static_cast<c10::ScalarType>(code)
                            : c10::kLong;
    const Shape sizes = take_shape(in);
    put(body, ArrayKind::kTensor);
    put(body, scalar);
    put_shape(sizes);
    const std::size_t width = c10::elementSize(scalar);
    const std::size_t nbytes = checked_nbytes(sizes, static_cast<std::int64_t>(width));
    for (std::size_t at = 0; at < std::min(nbytes, kLargestPart); at += width) {
      const std::uint8_t number = in.byte();
      body.push_back(static_cast<char>(number < 192 ? number % 4 : number));
      body.append(width - 1, number < 224 ? '\0' : '\xff');
    }
  }
  return make_message("\7\1\3\6\1x\0"sv, body);  // f(x=leaf)
}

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
  for (const Node& node : structure.nodes()) {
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

// Torch is not instrumented, so each of its complaints counts as coverage instead.
void note_refusal(std::string_view why) {
  [[gnu::section("__libfuzzer_extra_counters"), gnu::used]] static std::uint8_t counters[4096];
  if (!why.starts_with("invalid")) return;  // Our own may quote the input, in endless variety.
  std::size_t hash = 0;
  for (const char c : why.substr(0, 80)) {
    if (c >= 'a' && c <= 'z') hash = hash * 31 + c;
  }
  counters[hash % std::size(counters)] = 1;
}

void open_leaf(const Leaf& leaf) {
  describe(leaf);
  try {
    if (const auto* array = std::get_if<Array>(&leaf)) {
      const at::TensorBase tensor = tensor_of(*array);
      require(tensor.nbytes() == array->nbytes() && tensor.nbytes() <= tensor.storage().nbytes(),
              "a tensor fits its storage");
    } else if (const auto* composite = std::get_if<Composite>(&leaf)) {
      tensor_of(*composite);
    } else if (std::holds_alternative<TypedValue>(std::get<Value>(leaf))) {
      from_tree<std::variant<double, std::string, std::vector<int>, std::map<std::string, int>>>(
          {{}, {leaf}});
    }
  } catch (const EncodeError& error) {
    note_refusal(error.what());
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
    message = choices >= kCompositeChoices ? take_composite(in) : take_message(in);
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
  const auto counting = [](std::int64_t size) { return at::arange(size, c10::kLong); };
  const at::Tensor matrix = counting(8).view({2, 4}).remainder(3).to(c10::kFloat);
  const Array offsets = array_of(counting(2));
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
          array_of(matrix),
          array_of(counting(2048)),
          Array::over(ArrayKind::kNumpy, {ScalarType::kUndefined, 2, "|S2"}, {2}, "abcd"),
          Array::over(ArrayKind::kNumpyScalar, DType::of(ScalarType::kInt32), {}, "abcd"),
          Array::over(ArrayKind::kBatchSize, DType::of(ScalarType::kUInt8), {2, 0}, ""),
          composite_of(matrix.to_sparse()),
          composite_of(matrix.to_sparse(1)),
          composite_of(matrix.mul(0).to_sparse()),
          composite_of(matrix.to_sparse_csr()),
          composite_of(matrix.expand({2, 2, 4}).to_sparse_csr()),
          Composite{CompositeKind::kCsr,
                    false,
                    {1, 2},
                    {array_of(counting(2).mul(2)), array_of(counting(2).flip(0)), offsets}},
          composite_of(matrix.to_sparse_csc()),
          composite_of(matrix.to_sparse_bsr({2, 2})),
          composite_of(matrix.to_sparse_bsc({2, 2})),
          composite_of(at::_nested_tensor_from_tensor_list({counting(2), counting(3)})),
          Composite{CompositeKind::kJagged, false, {1}, {array_of(counting(1)), offsets}}};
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
  std::vector<std::string> inputs;
  Encoder encoder(kMaxMessageBytes);
  for (const Leaf& leaf : seed_leaves()) {
    for (const NodeKind container : {NodeKind::kLeaf, NodeKind::kList, NodeKind::kCustomList,
                                     NodeKind::kDict, NodeKind::kDataclass}) {
      const Tree tree = seed_call(leaf, container);
      const rpc::Payload payload = encoder.encode(tree);
      // Any choices but strict rules.
      std::string input(1, static_cast<char>(inputs.size() * 14 % kCompositeChoices));
      input.append(payload.schema).append(kSeparator).append(payload.body);
      for (const std::string_view block : payload.blocks) {
        put(input.append(kSeparator), static_cast<std::uint32_t>(block.size()));
        input.append(block.substr(0, 16));
      }
      inputs.push_back(std::move(input));
    }
  }
  // Recipes for valid tensors of one element: kind, coalesced, shape, and each part.
  const std::vector<std::vector<std::uint8_t>> recipes{
      {0, 1, 1, 2, /**/ 4, 2, 1, 1, 0, /**/ 6, 1, 1, 1},
      {1, 0, 2, 1, 2, /**/ 4, 1, 2, 0, 1, /**/ 4, 1, 1, 0, /**/ 6, 1, 1, 1},
      {3, 0, 2, 1, 2, /**/ 4, 1, 2, 0, 1, /**/ 4, 1, 1, 0, /**/ 6, 3, 1, 1, 1, 1},
      {4, 0, 3, 1, 1, 1, /**/ 3, 2, 1, 2, 0, 1, /**/ 3, 2, 1, 1, 0, /**/ 6, 4, 1, 1, 1, 1, 1},
      {5, 0, 0, 2, /**/ 6, 2, 1, 1, 1, /**/ 6, 2, 0, 1}};
  for (const auto& recipe : recipes) {
    inputs.emplace_back(1, static_cast<char>(kCompositeChoices))
        .append(recipe.begin(), recipe.end());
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
