// Padding and chunks on libtorch's tensors. The Python tests cover the core's cases in breadth.

#include "oxcart/batching/padding.h"

#include <ATen/ops/cat.h>

#include "oxcart/batching/chunks.h"
#include "tensors.h"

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

TEST(Padding, TensorsThatNoCopyCanServeAreNamed) {
  const at::Tensor item = counting({2});
  EXPECT_THAT(thrown<BatchError>([&] { pad({item, at::Tensor()}); }),
              HasSubstr("item 1 is undefined"));
  EXPECT_THAT(thrown<BatchError>([&] { pad({item, item.to(c10::kMeta)}); }),
              HasSubstr("item 1 is neither"));
  EXPECT_THAT(thrown<BatchError>([&] { pad({item, item.to_sparse()}); }), HasSubstr("layouts"));
  EXPECT_THAT(thrown<BatchError>([&] { unpad(item.view({1, 2}).to_sparse(), counting({1})); }),
              HasSubstr("dense"));
  EXPECT_THAT(thrown<BatchError>([&] { pad({item}).like(counting({1, 3})); }),
              HasSubstr("not padded like"));
}

TEST(Padding, NoItemsAndLazyViewsArePadded) {
  const Padded none = pad({});
  EXPECT_EQ(none.data.scalar_type(), c10::kFloat);
  EXPECT_TRUE(none.unpad().empty());
  EXPECT_THAT(flat(pad_without_mask({counting({2}, 1)._neg_view()})), ElementsAre(-1, -2));
  EXPECT_TRUE(to_tensor_mask({counting({2})}).second.item<bool>());
  EXPECT_TRUE(pad({counting({2})}, {.device = c10::kMeta}).mask.is_meta());
}

at::Tensor variable(c10::IntArrayRef sizes, std::int64_t start) {
  return counting(sizes, start).to(c10::kDouble).requires_grad_();
}

TEST(Padding, GradientsOfAnyOrderPassThroughBothWays) {
  for (const Pad& how : {Pad{.value = 9}, Pad{.dims = std::nullopt, .side = Side::kLeft}}) {
    const std::vector items{variable({1, 2}, 1), variable({0, 2}, 0), variable({2, 2}, 3)};
    const Padded padded = pad(items, {.pad = how, .batch_dim = 1});
    at::Tensor cubes = at::cat(padded.like(padded.data.pow(3)).unpad()).sum();
    cubes.backward({}, true, /*create_graph=*/true);
    const at::Tensor first = at::cat({items[0].grad(), items[2].grad()});
    EXPECT_THAT(flat(first), ElementsAre(3, 12, 27, 48, 75, 108));
    for (const at::Tensor& item : items) item.mutable_grad().reset();
    first.sum().backward();
    EXPECT_THAT(flat(items[2].grad()), ElementsAre(18, 24, 30, 36));
  }
}

TEST(Padding, GradientsReachEachOfManyItems) {
  std::vector<at::Tensor> items(600);
  for (std::int64_t i = 0; i < 600; ++i) items[i] = variable({i % 3}, i);
  at::cat(pad(items).unpad()).pow(2).sum().backward();
  for (const at::Tensor& item : items) ASSERT_TRUE(item.grad().equal(item.mul(2)));
}

TEST(Padding, SparseItemsStaySparseAndPassGradients) {
  const std::vector dense{variable({1, 2}, 1), variable({2, 1}, 3)};
  const PadOptions options{.pad = {.dims = std::nullopt, .side = Side::kLeft}};
  const at::Tensor expected = pad(dense, options).data;
  const at::Tensor plain =
      pad({dense[0].detach().to_sparse(), dense[1].detach().to_sparse()}, options).data;
  EXPECT_TRUE(plain.is_sparse() && plain.to_dense().equal(expected));
  const at::Tensor tracked =
      pad({dense[0].to_sparse(1), dense[1].to_sparse(1)}, options).data.to_dense();
  EXPECT_TRUE(tracked.equal(expected));
  tracked.pow(2).sum().backward();
  EXPECT_THAT(flat(dense[1].grad()), ElementsAre(6, 8));
}

TEST(Chunks, GradientsAndSparseOutputsAreJoined) {
  const at::Tensor input = variable({5}, 1);
  const auto function = [](at::TensorList inputs) {
    return std::vector{inputs[0].pow(2), inputs[0].detach().to_sparse()};
  };
  const std::vector<at::Tensor> outputs = chunked(function, {input}, 2, {.out_device = c10::kCPU});
  outputs.at(0).sum().backward();
  EXPECT_THAT(flat(input.grad()), ElementsAre(2, 4, 6, 8, 10));
  EXPECT_THAT(flat(outputs.at(1).to_dense()), ElementsAre(1, 2, 3, 4, 5));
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
