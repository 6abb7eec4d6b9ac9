#include "oxcart/tree/detail/composite.h"

#include <array>

namespace oxcart {

std::string Composite::kind_name() const {
  constexpr std::array kNames{"sparse COO", "sparse CSR", "sparse CSC", "sparse BSR",
                              "sparse BSC", "nested",     "jagged",     "quantized"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace oxcart
