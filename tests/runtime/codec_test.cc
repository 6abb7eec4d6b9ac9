#include <fmt/format.h>

#include <array>

#include "wire.h"

namespace oxcart::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string hex(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  return text;
}

std::string unspaced(std::string text) {
  std::erase(text, ' ');
  return text;
}

Tree values() {
  return list({leaf(Value()), leaf(Value(true)), number(-2), leaf(Value(BigInt{"\1\2"})),
               leaf(Value(1.5)), leaf(Value(std::complex(1.0, -2.0))), text("hi"),
               leaf(Value(Bytes{"\xff"})), leaf(Value(Pickled{"T", "p"}))});
}

Tree numpy_strings() {
  return leaf(Array::over(ArrayKind::kNumpy, {ElementType::kUndefined, 2, "|S2"}, {2}, "abcd"));
}

Tree dataclass() {
  TreeBuilder out;
  out.open(NodeKind::kDataclass, 1, "m:C", std::string(1, static_cast<char>(Tag::kNone)));
  out.key(string_literal("x"));
  out.leaf(Value());
  return std::move(out).finish();
}

// The codec moves a composite's parts, and leaves their meaning to whoever composes them.
Tree composite(CompositeKind kind, Shape sizes, std::vector<Array> parts) {
  return leaf(Composite{kind, kind == CompositeKind::kCoo, std::move(sizes), std::move(parts)});
}

std::vector<Tree> corpus() {
  using enum CompositeKind;
  const Array two = counting_array({2});
  const Array blocks = counting_array<float>({2, 2, 2});
  return {
      values(),
      numpy_strings(),
      dataclass(),
      arguments({list({}), dict({})}, {{"", each({number(1)})}}),
      list({leaf(counting_array({})), leaf(counting_array({0, 3})),
            leaf(transposed(counting_array<float>({4, 4})))}),
      list({leaf(transposed(counting_array({64, 64}))), number(1), leaf(counting_array({2048}))}),
      composite(kCoo, {2, 2, 2}, {counting_array({1, 2}), blocks}),
      composite(kCoo, {4, 4}, {counting_array({2, 0}), counting_array<float>({0})}),
      composite(kCsr, {2, 2}, {counting_array({3}), two, two}),
      composite(kBsc, {4, 4}, {counting_array({3}), two, blocks}),
      composite(kNested, {}, {two, counting_array({3})}),
      composite(kQuantized, {0},
                {counting_array<std::int8_t>({2}), counting_array<double>({2}), two})};
}

// Does with a tree what a receiver would.
void use(const Tree& tree) {
  for (std::size_t i = 0; i < tree.leaves.size(); ++i) {
    tree.structure.leaf_path(i);
    describe(tree.leaves[i]);
    clone(tree.leaves[i]);
  }
  tree.structure.sorted_hash();
}

TEST(Codec, TheCorpusSurvivesARoundTrip) {
  for (const Tree& tree : corpus()) {
    const Tree decoded = Wire(tree).decoded();
    EXPECT_TRUE(same(decoded, tree));
    const rpc::Message message = Wire(tree).message();
    EXPECT_TRUE(same(decode(message, kAcceptAll, SmallArrays::kBorrowed), tree));
  }
}

TEST(Codec, RandomViewsSurviveARoundTrip) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    using enum ElementType;
    const std::array dtypes{kBool, kBFloat16, kInt32, kComplex128};
    Shape sizes(between(random, 0, 3));
    for (std::int64_t& size : sizes) size = between(random, 0, 30);
    const Tree view = leaf(random_array(random, sizes, dtypes.at(seed % dtypes.size())));
    ASSERT_TRUE(same(Wire(view).decoded(), view)) << "seed " << seed;
  }
}

TEST(Codec, EveryDenseDTypeHasANameAndTravels) {
  int dense = 0;
  for (int code = 0; code <= UINT8_MAX; ++code) {
    const std::optional<DType> dtype = DType::of_code(code);
    if (!dtype) continue;
    ++dense;
    const Tree tree = leaf(Array::over(ArrayKind::kTensor, *dtype, {}, "0123456789abcdef"));
    EXPECT_THAT(describe(tree.leaves[0]), HasSubstr(" of shape ()"));
    EXPECT_TRUE(same(Wire(tree).decoded(), tree));
  }
  EXPECT_GE(dense, 43);
}

// Other releases read these bytes. A change here needs a new protocol version.
TEST(Codec, TheBytesArePinned) {
  const auto expect_bytes = [](const Tree& tree, const char* schema, const char* body) {
    const Wire wire(tree);
    EXPECT_EQ(hex(wire.schema), unspaced(schema));
    EXPECT_EQ(hex(wire.body), unspaced(body));
  };
  expect_bytes(values(), "01 09 000000000000000000",
               "00  01 01  02 feffffffffffffff  03 02 0102  04 000000000000f83f"
               "05 000000000000f03f 00000000000000c0  06 02 6869  07 01 ff  08 01 54 01 70");
  expect_bytes(arguments({list({}, NodeKind::kTuple)}, {{"k", dict({{"e", each({})}})}}),
               "07 02  09 020000000000000000 02 00  03 06016b 05 01  03 060165 03 00", "");
  expect_bytes(dataclass(), "09 01 03 6d3a43 01 00  03 060178 00", "00");
  expect_bytes(leaf(transposed(counting_array<std::int16_t>({2, 2}))), "00",
               "20 00 02 02 02 02  0000 0200 0100 0300");
  expect_bytes(numpy_strings(), "00", "20 01 ff 03 7c5332 02 01 02  61626364");
  expect_bytes(leaf(counting_array({2048})), "00", "20 00 04 01 8010");
  expect_bytes(composite(CompositeKind::kCoo, {2},
                         {counting_array({1, 1}, 1), counting_array<std::uint8_t>({1}, 1)}),
               "00", "21 00 01 01 02 02  00 04 02 01 01 0100000000000000  00 00 01 01 01");
}

TEST(Codec, ALargeArrayIsNotCopiedAtEitherEnd) {
  EXPECT_TRUE(Wire(leaf(counting_array({2047}))).blocks.empty());
  const Array large = counting_array({2048});
  Encoder encoder(1 << 20);
  EXPECT_EQ(static_cast<const void*>(encoder.encode(leaf(large)).blocks[0].data()), large.data);
  const rpc::Message message = Wire(leaf(large)).message();
  EXPECT_EQ(static_cast<void*>(array_at(decode(message, {})).data), message.blocks[0].data.get());
}

TEST(Codec, TheSenderNamesWhatCannotTravel) {
  const auto refusal = [](const Tree& odd) {
    return thrown<EncodeError>([&] { return Wire(dict({{"odd", odd}})); });
  };
  Array expanded = counting_array({1});
  expanded.sizes = {std::int64_t{1} << 40};
  expanded.strides = {0};
  EXPECT_THAT(refusal(leaf(expanded)), AllOf(HasSubstr("'odd'"), HasSubstr("max_message_bytes")));
  EXPECT_THAT(refusal(leaf(Value(Failure{}))), AllOf(HasSubstr("'odd'"), HasSubstr("Each")));
  EXPECT_THROW(Wire{Tree{}}, std::invalid_argument);
}

TEST(Codec, TheReceiverHoldsToItsRules) {
  const Wire wire(dict({{"k", values()}}));
  EXPECT_NO_THROW(wire.decoded({.max_depth = 2, .allow_pickle = true}));
  EXPECT_THAT(thrown<EncodeError>([&] { wire.decoded({.max_depth = 1}); }),
              HasSubstr("max_depth is 1"));
  EXPECT_THAT(thrown<EncodeError>([&] { wire.decoded({.max_depth = 2}); }),
              AllOf(HasSubstr("'k.8'"), HasSubstr("allow_pickle")));
}

TEST(Codec, AnyOtherLengthIsMalformed) {
  for (const Tree& tree : corpus()) {
    const Wire whole(tree);
    const auto expect_malformed = [&whole](const auto& change) {
      Wire wire = whole;
      change(wire);
      EXPECT_THAT(thrown<EncodeError>([&] { wire.decoded(); }), HasSubstr("malformed tree"));
    };
    for (std::string Wire::* part : {&Wire::schema, &Wire::body}) {
      for (std::size_t size = 0; size <= (whole.*part).size() + 1; ++size) {
        if (size == (whole.*part).size()) continue;
        expect_malformed([&](Wire& wire) { (wire.*part).resize(size); });
      }
    }
    expect_malformed([](Wire& wire) { wire.blocks.emplace_back(kSmallestBlock, 'x'); });
    if (whole.blocks.empty()) continue;
    expect_malformed([](Wire& wire) { wire.blocks.pop_back(); });
    expect_malformed([](Wire& wire) { wire.blocks[0].pop_back(); });
  }
}

TEST(Codec, AMutatedTreeIsDecodedOrRefused) {
  expect_mutations_to_be_decoded_or_refused(corpus(), use);
}

}  // namespace
}  // namespace oxcart::test
