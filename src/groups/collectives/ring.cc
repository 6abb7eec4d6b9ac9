#include "groups/collectives/ring.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string>

#include "groups/collectives/arithmetic.h"
#include "groups/collectives/element_loops.h"
#include "oxcart/tree/detail/accelerator.h"

namespace oxcart {
namespace {

// The first pieces of a block take what is left over, one element each.
Array piece_of(const Array& block, std::size_t piece, std::size_t pieces) {
  const auto count = static_cast<std::size_t>(block.sizes[0]);
  const auto start = [&](std::size_t at) {
    return static_cast<std::int64_t>(at * (count / pieces) + std::min(at, count % pieces));
  };
  return block.narrow(0, start(piece), start(piece + 1) - start(piece));
}

Array piece_like(const Array& own, const Tree& tree) {
  const Array* array = tree.leaves.size() == 1 ? std::get_if<Array>(&tree.leaves[0]) : nullptr;
  if (array == nullptr || array->dtype != own.dtype ||
      ShapeView(array->sizes) != ShapeView(own.sizes)) {
    throw_malformed("a member's piece of a reduction does not fit");
  }
  return dense_on(kCpu, *array);
}

}  // namespace

// A block has a piece for each member. Its pieces go round once to be summed, each ending at
// another member, and once more to be shared.
void reduce_round_ring(Communicator& communicator, std::string_view label, const Array& flat,
                       ReduceOp op, std::int64_t piece_bytes) {
  const Array host = dense_on(kCpu, flat);
  const std::size_t size = communicator.size();
  const std::array next{(communicator.rank() + 1) % size};
  const std::int64_t block_size = static_cast<std::int64_t>(size) *
                                  std::max<std::int64_t>(piece_bytes / host.dtype.itemsize, 1);

  for (std::int64_t start = 0; start < host.sizes[0]; start += block_size) {
    const Array block = host.narrow(0, start, std::min(block_size, host.sizes[0] - start));
    for (std::size_t step = 0; step < 2 * (size - 1); ++step) {
      const std::size_t sent = (communicator.rank() + 2 * size - step) % size;
      const std::string name = fmt::format("{}/{}/{}", label, start, step);
      communicator.send(next, name, {{}, {piece_of(block, sent, size)}});
      const Array own = piece_of(block, (sent + size - 1) % size, size);
      const Tree received = communicator.receive(name).result();
      const Array other = piece_like(own, received);
      if (step < size - 1) {
        loops::combine(own, other, op);
      } else {
        std::copy_n(other.data, other.nbytes(), own.data);
      }
    }
  }
  if (!flat.device.is_cpu()) Accelerator::get().copy(flat, host);
}

}  // namespace oxcart
