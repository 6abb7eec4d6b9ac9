#include "groups/collectives/ring.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

void combine(at::Tensor& own, const at::Tensor& other, ReduceOp op) {
  if (op == ReduceOp::kMin) {
    at::minimum_out(own, own, other);
  } else if (op == ReduceOp::kMax) {
    at::maximum_out(own, own, other);
  } else {
    own.add_(other);
  }
}

at::Tensor tensor_like(const at::Tensor& like, const Tree& tree) {
  const Array* array = tree.leaves.size() == 1 ? std::get_if<Array>(&tree.leaves[0]) : nullptr;
  if (array == nullptr || torch_type(array->dtype) != like.scalar_type() ||
      ShapeView(like.sizes()) != ShapeView(array->sizes)) {
    throw_malformed("a member's piece of a reduction does not fit");
  }
  return tensor_of(*array);
}

}  // namespace

// A block has a piece for each member. Its pieces go round once to be summed, each ending at
// another member, and once more to be shared.
void reduce_round_ring(Communicator& communicator, std::string_view label,
                       const at::TensorBase& flat, ReduceOp op, std::int64_t piece_bytes) {
  const at::Tensor host = at::Tensor(flat).cpu();
  const std::size_t size = communicator.size();
  const std::array next{(communicator.rank() + 1) % size};
  const auto members = static_cast<std::int64_t>(size);
  const std::int64_t block_size =
      members * std::max<std::int64_t>(piece_bytes / host.element_size(), 1);

  for (std::int64_t start = 0; start < host.numel(); start += block_size) {
    const std::vector<at::Tensor> pieces =
        host.slice(0, start, start + block_size).tensor_split(members);
    for (std::size_t step = 0; step < 2 * (size - 1); ++step) {
      const std::size_t sent = (communicator.rank() + 2 * size - step) % size;
      const std::string name = fmt::format("{}/{}/{}", label, start, step);
      communicator.send(next, name, {{}, {array_of(pieces[sent])}});
      at::Tensor own = pieces[(sent + size - 1) % size];
      const at::Tensor other = tensor_like(own, communicator.receive(name).result());
      if (step < size - 1) {
        combine(own, other, op);
      } else {
        own.copy_(other);
      }
    }
  }
  if (!flat.is_cpu()) at::Tensor(flat).copy_(host);
}

}  // namespace oxcart
