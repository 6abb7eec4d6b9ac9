#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>

#include "../batching/trees.h"
#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/rpc/recycling.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr DecodeRules kAcceptAll{.allow_pickle = true};

// An encoded tree that a test can change.
struct Wire {
  explicit Wire(const Tree& tree) {
    Encoder encoder(1 << 20);
    const rpc::Payload payload = encoder.encode(tree);
    schema = payload.schema;
    body = payload.body;
    blocks.assign(payload.blocks.begin(), payload.blocks.end());
  }

  // Each buffer has its exact size, so that a sanitizer sees any overrun.
  rpc::Message message() const {
    rpc::Message message;
    message.schema = std::make_shared<const std::string>(schema);
    message.storage = rpc::recycled_storage(body.size());
    message.body = {message.storage.get(), body.copy(message.storage.get(), body.size())};
    for (const std::string& block : blocks) {
      const auto copy = std::make_shared<std::string>(block);
      message.blocks.push_back({{copy, copy->data()}, copy->size()});
    }
    return message;
  }

  Tree decoded(const DecodeRules& rules = kAcceptAll) const { return decode(message(), rules); }

  std::string schema;
  std::string body;
  std::vector<std::string> blocks;
};

// While it lives, torch's allocations of a gigabyte or more fail the test.
class ModestAllocator final : public c10::Allocator {
 public:
  ModestAllocator() { c10::SetCPUAllocator(this); }
  ~ModestAllocator() override { c10::SetCPUAllocator(real_); }

  c10::DataPtr allocate(std::size_t nbytes) override {
    if (nbytes >= 1 << 30) throw std::logic_error(fmt::format("{} bytes were wanted", nbytes));
    return real_->allocate(nbytes);
  }
  void copy_data(void* target, const void* source, std::size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

 private:
  c10::Allocator* real_ = c10::GetCPUAllocator();
};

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
  return leaf(Array::over(ArrayKind::kNumpy, {ScalarType::kUndefined, 2, "|S2"}, {2}, "abcd"));
}

Tree dataclass() {
  TreeBuilder out;
  out.open(NodeKind::kDataclass, 1, "m:C", std::string(1, static_cast<char>(Tag::kNone)));
  out.key(string_literal("x"));
  out.leaf(Value());
  return std::move(out).finish();
}

std::vector<Tree> corpus() {
  const at::Tensor matrix = counting({4, 4}).remainder(3).to(c10::kFloat);
  return {values(),
          numpy_strings(),
          dataclass(),
          arguments({list({}), dict({})}, {{"", each({number(1)})}}),
          list({tensor(counting({})), tensor(counting({0, 3})), tensor(matrix.t())}),
          list({tensor(counting({64, 64}).t()), number(1), tensor(counting({2048}))}),
          tensor(matrix.to_sparse()),
          tensor(matrix.to_sparse(1)),
          tensor(matrix.mul(0).to_sparse()),
          tensor(matrix.to_sparse_csr()),
          tensor(matrix.to_sparse_csc()),
          tensor(matrix.to_sparse_bsr({2, 2})),
          tensor(matrix.to_sparse_bsc({2, 2})),
          tensor(at::_nested_tensor_from_tensor_list({counting({2}), counting({3})}))};
}

// Does with a tree what a receiver would.
void use(const Tree& tree) {
  for (std::size_t i = 0; i < tree.leaves.size(); ++i) {
    tree.structure.leaf_path(i);
    describe(tree.leaves[i]);
    if (!std::holds_alternative<Value>(tree.leaves[i])) tensor_at(tree, i);
  }
  tree.structure.sorted_hash();
}

TEST(Codec, TheCorpusSurvivesARoundTrip) {
  for (const Tree& tree : corpus()) {
    const Tree decoded = Wire(tree).decoded();
    EXPECT_TRUE(same(decoded, tree));
    const rpc::Message message = Wire(tree).message();
    EXPECT_TRUE(same(decode(message, kAcceptAll, SmallArrays::kBorrowed), tree));
    if (std::holds_alternative<Composite>(tree.leaves[0])) {
      EXPECT_TRUE(same(tensor(tensor_at(decoded)), tree));
    }
  }
}

TEST(Codec, RandomViewsSurviveARoundTrip) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const std::array dtypes{c10::kBool, c10::kBFloat16, c10::kInt, c10::kComplexDouble};
    Shape sizes(between(random, 0, 3));
    for (std::int64_t& size : sizes) size = between(random, 0, 30);
    const at::Tensor view = random_view(random, sizes, dtypes.at(seed % dtypes.size()));
    ASSERT_TRUE(tensor_at(Wire(tensor(view)).decoded()).equal(view)) << "seed " << seed;
  }
}

TEST(Codec, EveryDenseDTypeHasANameAndTravels) {
  for (int code = 0; code < static_cast<int>(c10::ScalarType::Undefined); ++code) {
    const auto scalar = static_cast<c10::ScalarType>(code);
    if (c10::isQIntType(scalar)) continue;
    const Tree tree =
        leaf(Array::over(ArrayKind::kTensor, dtype_of(scalar), {}, "0123456789abcdef"));
    EXPECT_THAT(describe(tree.leaves[0]), HasSubstr(" of shape ()"));
    EXPECT_TRUE(same(tensor(tensor_at(Wire(tree).decoded())), tree));
  }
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
  expect_bytes(tensor(counting({2, 2}).to(c10::kShort).t()), "00",
               "20 00 02 02 02 02  0000 0200 0100 0300");
  expect_bytes(numpy_strings(), "00", "20 01 ff 03 7c5332 02 01 02  61626364");
  expect_bytes(tensor(counting({2048})), "00", "20 00 04 01 8010");
  expect_bytes(tensor(counting({2}).to(c10::kByte).to_sparse()), "00",
               "21 00 01 01 02 02  00 04 02 01 01 0100000000000000  00 00 01 01 01");
}

TEST(Codec, ALargeArrayIsNotCopiedAtEitherEnd) {
  EXPECT_TRUE(Wire(tensor(counting({2047}))).blocks.empty());
  const at::Tensor large = counting({2048});
  Encoder encoder(1 << 20);
  EXPECT_EQ(static_cast<const void*>(encoder.encode(tensor(large)).blocks[0].data()),
            large.data_ptr());
  const rpc::Message message = Wire(tensor(large)).message();
  EXPECT_EQ(tensor_at(decode(message, {})).data_ptr(), message.blocks[0].data.get());
}

TEST(Codec, TheSenderNamesWhatCannotTravel) {
  const auto refusal = [](const Tree& odd) {
    return thrown<EncodeError>([&] { return Wire(dict({{"odd", odd}})); });
  };
  EXPECT_THAT(refusal(tensor(counting({1}).expand({std::int64_t{1} << 40}))),
              AllOf(HasSubstr("'odd'"), HasSubstr("max_message_bytes")));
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
  const std::vector<Tree> trees = corpus();
  const ModestAllocator allocator;
  int refused = 0;
  constexpr int kSeeds = 10'000;
  for (int seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    Wire wire(trees[seed % trees.size()]);
    for (std::int64_t left = between(random, 1, 3); left > 0; --left) {
      std::string& bytes = random() % 4 == 0 ? wire.schema : wire.body;
      // Half of the changes go to the start, where the shapes are.
      const std::size_t reach = random() % 2 == 0 ? 16 : bytes.size();
      const std::size_t at = random() % (std::min(reach, bytes.size()) + 1);
      std::string count;
      put_count(count, random() % 2 == 0 ? random() % 8 : std::uint64_t{1} << (random() % 64));
      bytes.replace(at, random() % 8 == 0 ? random() % 9 : 1,
                    random() % 4 == 0 ? std::string(1, static_cast<char>(random())) : count);
    }
    try {
      use(wire.decoded());
    } catch (const EncodeError&) {
      ++refused;
    } catch (const std::exception& error) {
      FAIL() << "seed " << seed << ": " << error.what();
    }
  }
  EXPECT_GT(refused, kSeeds / 2);
  EXPECT_LT(refused, kSeeds);
}

TEST(Codec, SparseIndicesAreValidated) {
  const auto refusal = [](CompositeKind kind, Shape sizes, const std::vector<at::Tensor>& parts) {
    Composite sparse{kind, true, std::move(sizes), {}};
    for (const at::Tensor& part : parts) sparse.parts.push_back(array_of(part));
    const ModestAllocator allocator;
    return thrown<EncodeError>([&] { use(Wire(leaf(sparse)).decoded()); });
  };
  const at::Tensor two = counting({2});
  const CompositeKind coo = CompositeKind::kCoo;
  ASSERT_EQ(refusal(coo, {2}, {counting({1, 2}), two}), "nothing was thrown");
  for (const at::Tensor& indices : {counting({1, 2}, 1), counting({1, 2}, -1), counting({1, 1}),
                                    counting({1, 2}).flip(1), counting({1, 2}).to(c10::kFloat)}) {
    EXPECT_THAT(refusal(coo, {2}, {indices, two}), HasSubstr("invalid sparse COO"));
  }
  EXPECT_THAT(refusal(coo, {}, {counting({1, 2}), counting({})}), HasSubstr("no dims"));
  EXPECT_THAT(refusal(coo, {}, {counting({0, 1 << 30}), two}), HasSubstr("huge dim"));
  EXPECT_THAT(refusal(coo, {2}, {two}), HasSubstr("number of parts"));

  const CompositeKind csr = CompositeKind::kCsr;
  ASSERT_EQ(refusal(csr, {2, 2}, {counting({3}), two, two}), "nothing was thrown");
  EXPECT_THAT(refusal(csr, {2, 2}, {counting({3}), two.add(1), two}),
              HasSubstr("invalid sparse CSR"));
  for (const std::int64_t end : {std::int64_t{-1}, std::int64_t{3}, std::int64_t{1} << 40}) {
    const at::Tensor row_ends = counting({3});
    row_ends[1].fill_(end);
    EXPECT_THAT(refusal(csr, {2, 2}, {row_ends, two, two}), HasSubstr("invalid sparse CSR"));
  }
}

TEST(Codec, ValidatedIndicesAreOutOfTheSendersReach) {
  const rpc::Message message = Wire(tensor(counting({2048}, 1).to_sparse())).message();
  const at::Tensor sparse = tensor_at(decode(message, {}));
  std::fill_n(message.blocks[0].data.get(), message.blocks[0].size, 0x7f);
  EXPECT_TRUE(sparse._indices().equal(counting({1, 2048})));
}

}  // namespace
}  // namespace oxcart::test
