#include "split.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <iterator>

namespace oxcart {

std::vector<at::Tensor> split_in_tree(const at::Tensor& whole, c10::IntArrayRef sizes,
                                      std::int64_t dim, Split split) {
  constexpr std::size_t kFanOut = 256;
  if (sizes.size() <= kFanOut || !whole.requires_grad()) return (whole.*split)(sizes, dim);
  std::vector<c10::IntArrayRef> groups;
  std::vector<std::int64_t> totals;
  for (std::size_t start = 0; start < sizes.size(); start += kFanOut) {
    groups.push_back(sizes.slice(start, std::min(kFanOut, sizes.size() - start)));
    totals.push_back(c10::sum_integers(groups.back()));
  }
  std::vector<at::Tensor> parts;
  parts.reserve(sizes.size());
  for (std::size_t i = 0; const at::Tensor& group : split_in_tree(whole, totals, dim, split)) {
    std::ranges::move((group.*split)(groups[i++], dim), std::back_inserter(parts));
  }
  return parts;
}

}  // namespace oxcart
