#include "oxcart/tree/detail/composite.h"

#include <algorithm>
#include <array>

namespace oxcart {

std::string Composite::kind_name() const {
  constexpr std::array kNames{"sparse COO", "sparse CSR", "sparse CSC", "sparse BSR",
                              "sparse BSC", "nested",     "jagged",     "quantized"};
  return kNames.at(static_cast<std::size_t>(kind));
}

bool is_empty_yet_huge(const Array& indices) {
  return indices.nbytes() == 0 && std::ranges::max(indices.sizes) > 1 << 20;
}

}  // namespace oxcart
