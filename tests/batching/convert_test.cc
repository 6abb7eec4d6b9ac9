// Between C++ values and trees. What only Python can send is in tests/python/test_cpp_peer.py.

#include "oxcart/tree/convert.h"

#include <array>
#include <chrono>
#include <deque>
#include <filesystem>
#include <list>
#include <map>
#include <set>
#include <span>
#include <unordered_map>

#include "oxcart/batching/padded_array.h"
#include "oxcart/batching/splitter.h"
#include "trees.h"

template <>
struct oxcart::Registered<std::chrono::seconds> {
  static std::int64_t flatten(std::chrono::seconds time) { return time.count(); }
  static std::chrono::seconds unflatten(std::int64_t count) { return std::chrono::seconds(count); }
};

namespace oxcart::test {
namespace {

using testing::StrEq;
using testing::ThrowsMessage;

enum class Colour : std::uint8_t { kRed, kGreen };

struct Branch {
  bool operator==(const Branch&) const = default;

  Colour colour = Colour::kRed;
  std::optional<std::chrono::seconds> age{};
  std::vector<Branch> twigs{};
  OXCART_FIELDS(colour, age, twigs)
};

template <typename... Values>
void expect_round_trips(const Values&... values) {
  const auto check = []<typename T>(const T& value) {
    EXPECT_TRUE(from_tree<T>(to_tree(value)) == value) << typeid(T).name();
  };
  (check(values), ...);
}

TEST(Convert, ValuesComeBackAsTheyWere) {
  expect_round_trips(true, std::int8_t{-128}, ~std::uint64_t{0}, std::uint64_t{1} << 63, 0.1, 0.1F,
                     std::complex<float>(1, 2), std::string("a\0b", 3), std::monostate(),
                     std::optional<int>(), std::optional(0), std::variant<int, bool, double>(true),
                     std::variant<int, bool, double>(2.0));
}

TEST(Convert, ContainersComeBackAsTheyWere) {
  expect_round_trips(std::vector{true, false}, std::deque{1, 2}, std::list{0.5}, std::set{3, 1},
                     std::array{1, 2}, std::tuple<>(), std::tuple(1, std::pair(2.0, false)),
                     std::map<std::tuple<int, bool>, int>{{{1, true}, 2}},
                     std::unordered_map<std::string, std::vector<int>>{{"a", {}}, {"b", {1}}},
                     Each<int>{1, 2},
                     Branch{Colour::kGreen, std::chrono::seconds(3), {{}, {.twigs = {{}}}}});
}

TEST(Convert, EachTypeHasItsPlaceInATree) {
  const Array x = counting_array({2});
  const std::array numbers{1, 2};
  const char* const nothing = nullptr;
  EXPECT_TRUE(
      same(to_tree(std::tuple("a", std::string_view("b"), nothing, Array(), x)),
           list({text("a"), text("b"), leaf(Value()), leaf(Value()), leaf(x)}, NodeKind::kTuple)));
  EXPECT_TRUE(same(to_tree(std::span(numbers)), list({number(1), number(2)})));
  EXPECT_TRUE(same(to_tree(Each<Tree>{number(1), list({})}), each({number(1), list({})})));
  EXPECT_TRUE(same(to_tree(Branch{Colour::kGreen, std::chrono::seconds(3)}),
                   dict({{"colour", number(1)}, {"age", number(3)}, {"twigs", list({})}})));
}

Tree typed(std::string type_name, std::string literal) {
  return leaf(Value(TypedValue{std::move(type_name), std::move(literal)}));
}

TEST(Convert, PathsAndSameComeBackAsTheyWere) {
  expect_round_trips(std::filesystem::path("a/b"), std::map<std::filesystem::path, int>{{"a", 1}},
                     Same{std::vector{1, 2}});
}

TEST(Convert, ATypedValueReadsAsItsPlainForm) {
  EXPECT_EQ(from_tree<Colour>(typed("m:Colour:GREEN", int_literal(1))), Colour::kGreen);
  EXPECT_EQ(from_tree<std::string>(typed("uuid:UUID", string_literal("ab"))), "ab");
  const Tree set = typed("builtins:set", "\x11\x02" + int_literal(4) + int_literal(5));
  EXPECT_EQ(from_tree<std::set<int>>(set), (std::set{4, 5}));
  EXPECT_THAT([&] { (from_tree<std::map<std::string, std::vector<bool>>>(dict({{"s", set}}))); },
              ThrowsMessage<EncodeError>(StrEq("'s.0' must be a bool, not 4")));
  EXPECT_THAT([&] { from_tree<int>(typed("pathlib:Path", string_literal("a"))); },
              ThrowsMessage<EncodeError>(StrEq("the root must be an int, not <pathlib:Path a>")));
}

TEST(Convert, AVectorIsSplitOnlyAsAnEachOrASame) {
  const auto second_share = [](const auto& result) {
    const Tree tree = to_tree(result);
    return Splitter(tree, JoinMode::kStack, 2, 2).share(1, 1, 1).tree;
  };
  EXPECT_TRUE(same(second_share(Each<int>{4, 5}), number(5)));
  EXPECT_TRUE(same(second_share(Same{std::vector{4, 5}}), list({number(4), number(5)})));
  EXPECT_THAT([&] { second_share(std::vector{4, 5}); },
              ThrowsMessage<BatchError>(testing::HasSubstr("ambiguous")));
  EXPECT_THROW(second_share(std::set{4, 5}), BatchError);
  EXPECT_THROW(second_share(std::map<int, int>{{0, 4}, {1, 5}}), BatchError);
  const Array whole = counting_array({2, 2});
  std::vector rows{whole.select(0, 0), whole.select(0, 1)};
  for (Array& row : rows) row.buffer = whole.buffer;
  EXPECT_THROW(second_share(rows), BatchError);
}

TEST(Convert, ArraysAreSharedAndRowsAreOwned) {
  Array x = counting_array({2, 3});
  EXPECT_EQ(from_tree<Array>(to_tree(x)).data, x.data);
  const auto trees = from_tree<std::vector<Tree>>(to_tree(x));
  const auto rows = from_tree<std::vector<Array>>(to_tree(x));
  std::ranges::fill(x.elements<std::int64_t>(), 0);
  EXPECT_TRUE(same(trees.at(1), leaf(counting_array({3}, 3))));
  EXPECT_TRUE(same(leaf(rows.at(1)), leaf(counting_array({3}, 3))));
}

TEST(Convert, AnArrayIsReadAsAContiguousTensor) {
  Array numpy = transposed(counting_array<float>({2, 2}));
  numpy.kind = ArrayKind::kNumpy;
  const auto read = from_tree<Array>(leaf(numpy));
  EXPECT_EQ(read.kind, ArrayKind::kTensor);
  EXPECT_TRUE(std::ranges::equal(read.elements<float>(), std::array{0, 2, 1, 3}));
}

TEST(Convert, NumbersAndListsAreReadAsArrays) {
  const auto read = [](const auto& value) { return leaf(from_tree<Array>(to_tree(value))); };
  EXPECT_TRUE(same(read(true), leaf(Array::of({true}, {}))));
  EXPECT_TRUE(same(read(std::vector<std::vector<int>>{{0}, {1}}), leaf(counting_array({2, 1}))));
  EXPECT_TRUE(same(read(std::tuple(1, 0.5)), leaf(Array::of({1.0F, 0.5F}))));
  EXPECT_THAT([&] { read("x"); },
              ThrowsMessage<EncodeError>(StrEq("the root must be a tensor, not 'x'")));
  EXPECT_THAT(
      [&] { read(leaf(Composite{CompositeKind::kNested, false, {}, {}})); },
      ThrowsMessage<EncodeError>(StrEq("the root must be a dense tensor, not a nested tensor")));
}

TEST(Convert, AnArrayOfNoDimsIsReadAsANumber) {
  const auto scalar = [](auto number) { return leaf(Array::of({number}, {})); };
  EXPECT_TRUE(from_tree<bool>(scalar(true)));
  EXPECT_EQ(from_tree<std::int64_t>(scalar(INT64_MIN + 1)), INT64_MIN + 1);
  EXPECT_EQ(from_tree<std::uint64_t>(scalar(UINT64_MAX)), UINT64_MAX);
  EXPECT_EQ(from_tree<double>(scalar(0.1)), 0.1);
  EXPECT_EQ(from_tree<std::complex<double>>(scalar(std::complex(1.0, 0.1))),
            std::complex(1.0, 0.1));
  EXPECT_THROW(from_tree<int>(scalar(1.0F)), EncodeError);
}

TEST(Convert, APaddedArrayKeepsItsForm) {
  const PaddedArray padded{counting_array({2, 1}),
                           Array::of({true, true}, {2, 1}),
                           Array::of<std::int64_t>({2}, {1, 1}),
                           {{0}, 1, Side::kLeft}};
  const auto read = from_tree<PaddedArray>(to_tree(padded));
  EXPECT_EQ(read.form.batch_dim, 1);
  EXPECT_TRUE(same(to_tree(read), to_tree(padded)));
  EXPECT_THAT([&] { from_tree<PaddedArray>(to_tree(std::vector(3, padded.data))); },
              ThrowsMessage<EncodeError>(StrEq("the root must be a Padded, not a list of 3")));
}

TEST(Convert, AMismatchGivesItsPath) {
  const Tree twig = dict({{"colour", text("red")}, {"twigs", list({})}});
  EXPECT_THAT([&] { from_tree<Branch>(dict({{"colour", number(0)}, {"twigs", list({twig})}})); },
              ThrowsMessage<EncodeError>(StrEq("'twigs.0.colour' must be an int, not 'red'")));
  EXPECT_THAT([] { (from_tree<std::array<int, 2>>(list({}))); },
              ThrowsMessage<EncodeError>(StrEq("the root must be a tuple of 2, not a list of 0")));
  EXPECT_THROW(to_tree(std::map<std::vector<int>, int>{{{1}, 2}}), EncodeError);
  EXPECT_THROW(from_tree<int>(Tree()), std::invalid_argument);
}

TEST(Convert, FloatsAreRefusedOnlyPastTheirRange) {
  EXPECT_THAT([] { from_tree<float>(to_tree(1e300)); },
              ThrowsMessage<EncodeError>(testing::HasSubstr("at most 3.40282e+38")));
  EXPECT_THROW(from_tree<std::complex<float>>(to_tree(std::complex(0.0, -1e300))), EncodeError);
  EXPECT_EQ(from_tree<float>(to_tree(HUGE_VAL)), HUGE_VALF);
  EXPECT_EQ(from_tree<double>(to_tree(UINT64_MAX)), 0x1p64);
}

TEST(Convert, AnArrayOfCharsNeedsNoTerminator) {
  const struct {
    char code[2]{'a', 'b'};
    char next[2]{'c', '\0'};
  } fields;
  EXPECT_EQ(from_tree<std::string>(to_tree(fields.code)), "ab");
  EXPECT_EQ(from_tree<std::string>(to_tree(fields.next)), "c");
}

TEST(Convert, AKeyOfAnyLengthIsItsLiteral) {
  for (const std::size_t length : {0, 125, 126, 127, 128, 300}) {
    const std::string key(length, 'k');
    EXPECT_EQ(to_tree(std::map{std::pair{key, 1}}).structure.nodes()[1].key, string_literal(key));
  }
}

}  // namespace
}  // namespace oxcart::test
