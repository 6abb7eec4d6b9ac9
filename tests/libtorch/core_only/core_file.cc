// Stands for a part of a program that is built against oxcart::core alone. It has a folder of its
// own, so that a unity build compiles it alone.

#undef OXCART_LIBTORCH

#include "core_file.h"

#include <cstdint>
#include <vector>

namespace oxcart::test {

void define_from_core_file(Peer& peer) {
  peer.define("sizes", [](const Array& x) { return std::vector(x.sizes.begin(), x.sizes.end()); });
}

Gift gift_from_core_file(Peer& peer, std::string_view to) {
  return give(peer.allocate(to, {2, 3}, ElementType::kInt8));
}

}  // namespace oxcart::test
