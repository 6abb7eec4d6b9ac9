// Between libtorch's types and Oxcart's.

#include "tensors.h"

#include <array>

#include "oxcart/batching/containers.h"
#include "oxcart/batching/convert.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/errors.h"
#include "oxcart/batching/tree.h"
#include "oxcart/options.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Array, ResolvesLazyViews) {
  const at::Tensor z = counting({3}).to(c10::kComplexFloat).mul(c10::complex<double>(1, 2));
  EXPECT_TRUE(same(tensor(z.conj()), tensor(z.conj_physical())));
  EXPECT_TRUE(same(tensor(z._neg_view()), tensor(z.neg())));
}

TEST(Array, SharesOnlyMemoryThatItKeepsAlive) {
  const at::Tensor tail = counting({4, 2}).narrow(0, 1, 3);
  const Array array = array_of(tail);
  EXPECT_EQ(tensor_of(array).data_ptr(), tail.data_ptr());
  EXPECT_NE(tensor_of(array.narrow(0, 0, 3)).data_ptr(), tail.data_ptr());
}

TEST(Array, RefusesATensorWhoseStorageWasShrunk) {
  const at::Tensor shrunk = counting({4});
  shrunk.storage().set_nbytes(31);
  EXPECT_THAT(thrown<EncodeError>([&] { array_of(shrunk); }), HasSubstr("shrunk"));
}

TEST(CopyPlan, AgreesWithTorchOnRandomViews) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    const std::array dtypes{c10::kByte, c10::kHalf, c10::kFloat, c10::kLong, c10::kComplexDouble};
    const c10::ScalarType dtype = dtypes.at(seed % dtypes.size());
    Shape sizes(between(random, 0, 5));
    for (std::int64_t& size : sizes) size = random() % 20 == 0 ? 0 : between(random, 1, 4);
    const at::Tensor source = random_view(random, sizes, dtype);

    // The target is a window in a larger tensor, whose other elements must stay as they are.
    Shape outer = sizes;
    for (std::int64_t& size : outer) size += between(random, 0, 1);
    const at::Tensor actual = counting(outer).neg().to(dtype);
    const at::Tensor expected = actual.clone();
    expected.as_strided(sizes, expected.strides()).copy_(source);
    CopyPlan plan;
    plan.add(array_of(actual.as_strided(sizes, actual.strides())), array_of(source));
    plan.run();
    ASSERT_TRUE(actual.equal(expected)) << "seed " << seed;
  }
}

TEST(Convert, TensorsAreSharedAndAnUndefinedOneIsNone) {
  const at::Tensor x = counting({2, 3});
  EXPECT_EQ(from_tree<at::Tensor>(to_tree(x)).const_data_ptr(), x.const_data_ptr());
  EXPECT_TRUE(same(to_tree(std::vector{at::Tensor(), x}), list({leaf(Value()), tensor(x)})));
  EXPECT_TRUE(from_tree<at::Tensor>(to_tree(x.to_sparse())).to_dense().equal(x));
}

TEST(Convert, DevicesAndDTypesComeBackAsTheyWere) {
  EXPECT_EQ(from_tree<c10::Device>(to_tree(c10::Device("cuda:1"))), c10::Device("cuda:1"));
  EXPECT_THROW(from_tree<c10::Device>(text("abacus")), EncodeError);
  EXPECT_EQ(from_tree<c10::ScalarType>(to_tree(c10::kHalf)), c10::kHalf);
  const Tree named = leaf(Value(TypedValue{"torch:dtype", string_literal("bfloat16")}));
  EXPECT_EQ(from_tree<c10::ScalarType>(named), c10::kBFloat16);
}

TEST(Options, TakeDevicesAsTorchWritesThem) {
  const auto names = [](const DefineOptions& options) {
    std::vector<std::string> all;
    for (const c10::Device device : options.devices) all.push_back(device.str());
    return all;
  };
  EXPECT_THAT(names({.devices = {at::kCPU, at::kCUDA}}), ElementsAre("cpu", "cuda"));
  EXPECT_THAT(names({.devices = {{at::kCUDA, 1}}}), ElementsAre("cuda:1"));
  EXPECT_THAT(names({.devices = {{"cuda:0"}, {"cuda:1"}}}), ElementsAre("cuda:0", "cuda:1"));
  EXPECT_THAT(names({.devices = std::vector(2, c10::Device("cuda"))}), ElementsAre("cuda", "cuda"));
  EXPECT_THAT(thrown<std::invalid_argument>([&] { names({.devices = {at::kMeta}}); }),
              HasSubstr("not meta"));
  EXPECT_THROW(names({.devices = {c10::Device("xla:1")}}), std::invalid_argument);

  const DefineOptions options{.devices = {at::kCPU}};
  EXPECT_TRUE(options.devices[0] == at::kCPU && options.devices[0] == counting({}).device());
  EXPECT_TRUE(counting({}).to(options.devices[0]).is_cpu());
}

}  // namespace
}  // namespace oxcart::test
