// The C++ API of padding and chunks. The Python tests cover their cases in breadth.

#include "oxcart/batching/chunks.h"
#include "oxcart/batching/padding.h"
#include "oxcart/tree/errors.h"
#include "oxcart/tree/torch_bridge.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::int64_t> flat(const at::Tensor& values) {
  const at::Tensor dense = values.to(c10::kLong).contiguous();
  const auto* data = dense.const_data_ptr<std::int64_t>();
  return {data, data + dense.numel()};
}

TEST(Padding, PadsOnEitherSideAndUnpads) {
  const std::vector items{counting({3}, 1), counting({0}), counting({1}, 7)};
  const Padded right = pad(items);
  EXPECT_THAT(flat(right.data), ElementsAre(1, 2, 3, 0, 0, 0, 7, 0, 0));
  EXPECT_THAT(flat(right.mask), ElementsAre(1, 1, 1, 0, 0, 0, 1, 0, 0));
  EXPECT_THAT(flat(right.sizes), ElementsAre(3, 0, 1));
  EXPECT_THAT(flat(right.like(right.data.neg()).unpad().at(2)), ElementsAre(-7));

  const Padded left = pad(items, {.pad = {.value = -1, .side = Side::kLeft}, .batch_dim = 1});
  EXPECT_THAT(flat(left.data), ElementsAre(1, -1, -1, 2, -1, -1, 3, -1, 7));
  EXPECT_THAT(flat(unpad_packed(left.data, left.sizes, left.form)), ElementsAre(1, 2, 3, 7));
}

TEST(Padding, ATensorAndMaskTurnBackIntoANestedTensor) {
  const std::vector items{counting({1, 2}, 1), counting({2, 1}, 3)};
  const auto [data, mask] = to_tensor_mask(items);
  EXPECT_THAT(flat(data), ElementsAre(1, 2, 0, 0, 3, 0, 4, 0));
  EXPECT_TRUE(mask.equal(data.ne(0)));
  const Padded padded = pad(items, {.pad = {.dims = std::nullopt}});
  const std::vector<at::Tensor> back = from_padded_tensor(data, padded.sizes).unbind();
  EXPECT_TRUE(back.at(0).equal(items[0]) && back.at(1).equal(items[1]));
}

TEST(Padding, BadInputNamesTheItem) {
  EXPECT_THAT(thrown<BatchError>([] { pad({counting({2}), counting({2, 2})}); }),
              AllOf(HasSubstr("item 1"), HasSubstr("ranks")));
  EXPECT_THAT(thrown<BatchError>([] { pad({counting({5})}, {.pad = {.length = {4}}}); }),
              HasSubstr("item 0 has size 5"));
  EXPECT_THAT(thrown<BatchError>([] { unpad(counting({2, 3}), counting({2}, 3)); }),
              HasSubstr("item 1 has size 4"));
}

TEST(Chunks, OutputsOfAnyLengthAreJoined) {
  std::vector<std::int64_t> rows;
  const at::Tensor scratch = counting({3});
  const auto function = [&](at::TensorList inputs) {
    rows.push_back(inputs[0].size(0));
    return std::vector{scratch.narrow(0, 0, rows.back()).copy_(inputs[0].mul(inputs[1])),
                       inputs[0].narrow(0, 0, 1), at::Tensor()};
  };
  const std::vector<at::Tensor> outputs = chunked(function, {counting({7}), counting({}, 2)}, 3);
  EXPECT_THAT(rows, ElementsAre(3, 3, 1));
  EXPECT_THAT(flat(outputs.at(0)), ElementsAre(0, 2, 4, 6, 8, 10, 12));
  EXPECT_THAT(flat(outputs.at(1)), ElementsAre(0, 3, 6));
  EXPECT_FALSE(outputs.at(2).defined());
}

TEST(Chunks, InputsAndOutputsMustAgree) {
  const auto square = [](at::TensorList inputs) {
    return std::vector{counting({inputs[0].size(0), inputs[0].size(0)})};
  };
  EXPECT_THAT(thrown<BatchError>([&] { chunked(square, {counting({4}), counting({5})}, 2); }),
              HasSubstr("input 1 has 5 rows"));
  EXPECT_THAT(thrown<BatchError>([&] { chunked(square, {counting({3})}, 2); }),
              AllOf(HasSubstr("(2, 2)"), HasSubstr("(1, 1)")));
}

}  // namespace
}  // namespace oxcart::test
