// Makes libtorch's tensors of decoded leaves, which validates the sparse and nested ones.

#include <ATen/ops/_nested_tensor_from_tensor_list.h>
#include <ATen/ops/arange.h>

#include <variant>
#include <vector>

#include "codec/decoder.h"
#include "oxcart/batching/errors.h"
#include "oxcart/libtorch/bridge.h"
#include "tree_input.h"

namespace oxcart::fuzz {
namespace {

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

void make_tensor(const Leaf& leaf) {
  if (const auto* array = std::get_if<Array>(&leaf)) {
    const at::Tensor tensor = tensor_of(*array);
    require(tensor.nbytes() == array->nbytes() && tensor.nbytes() <= tensor.storage().nbytes(),
            "a tensor fits its storage");
  } else if (const auto* composite = std::get_if<Composite>(&leaf)) {
    tensor_of(*composite);
  }
}

void run(Input in) {
  const std::uint8_t choices = in.byte();
  try {
    const rpc::Message message = message_for(choices, in);
    const SmallArrays small = (choices & 2) != 0 ? SmallArrays::kBorrowed : SmallArrays::kCopied;
    for (const Leaf& leaf : decode(message, {}, small).leaves) make_tensor(leaf);
  } catch (const EncodeError& error) {
    note_refusal(error.what());
  }
}

std::vector<Leaf> seed_leaves() {
  const auto counting = [](std::int64_t size) { return at::arange(size, c10::kLong); };
  const at::Tensor matrix = counting(8).view({2, 4}).remainder(3).to(c10::kFloat);
  const Array offsets = array_of(counting(2));
  return {array_of(matrix),
          array_of(counting(2048)),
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

std::vector<std::string> seeds() {
  std::vector<std::string> inputs = recipe_seeds();
  for (const Leaf& leaf : seed_leaves()) inputs.push_back(input_for({{}, {leaf}}, 0));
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
