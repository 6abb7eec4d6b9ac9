// Tensors that have crossed the wire, or that a sender has made up.

#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>

#include "../runtime/wire.h"
#include "tensors.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;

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

std::vector<Tree> tensor_corpus() {
  const at::Tensor matrix = counting({4, 4}).remainder(3).to(c10::kFloat);
  return {tensor(counting({})),
          tensor(counting({0, 3})),
          tensor(matrix.t()),
          tensor(counting({64, 64}).t()),
          tensor(matrix.to_sparse()),
          tensor(matrix.to_sparse(1)),
          tensor(matrix.mul(0).to_sparse()),
          tensor(matrix.to_sparse_csr()),
          tensor(matrix.to_sparse_csc()),
          tensor(matrix.to_sparse_bsr({2, 2})),
          tensor(matrix.to_sparse_bsc({2, 2})),
          tensor(at::_nested_tensor_from_tensor_list({counting({2}), counting({3})}))};
}

void make_tensors(const Tree& tree) {
  for (std::size_t i = 0; i < tree.leaves.size(); ++i) {
    if (!std::holds_alternative<Value>(tree.leaves[i])) tensor_at(tree, i);
  }
}

TEST(Codec, EveryLayoutSurvivesARoundTrip) {
  for (const Tree& tree : tensor_corpus()) {
    EXPECT_TRUE(same(tensor(tensor_at(Wire(tree).decoded())), tree));
  }
}

TEST(Codec, ASparseTensorHasThePinnedBytes) {
  const Composite pinned{CompositeKind::kCoo,
                         true,
                         {2},
                         {counting_array({1, 1}, 1), counting_array<std::uint8_t>({1}, 1)}};
  EXPECT_TRUE(same(tensor(counting({2}).to(c10::kByte).to_sparse()), leaf(pinned)));
}

TEST(Codec, ALargeTensorIsTheReceivedBlock) {
  const rpc::Message message = Wire(tensor(counting({2048}))).message();
  EXPECT_EQ(tensor_at(decode(message, {})).data_ptr(), message.blocks[0].data.get());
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

TEST(Codec, AMutatedTensorIsComposedOrRefused) {
  const std::vector<Tree> trees = tensor_corpus();
  const ModestAllocator allocator;
  expect_mutations_to_be_decoded_or_refused(trees, make_tensors);
}

TEST(Codec, SparseIndicesAreValidated) {
  const auto refusal = [](CompositeKind kind, Shape sizes, const std::vector<at::Tensor>& parts) {
    Composite sparse{kind, true, std::move(sizes), {}};
    for (const at::Tensor& part : parts) sparse.parts.push_back(array_of(part));
    const ModestAllocator allocator;
    return thrown<EncodeError>([&] { make_tensors(Wire(leaf(sparse)).decoded()); });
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
