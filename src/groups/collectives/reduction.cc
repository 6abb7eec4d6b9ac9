#include "groups/collectives/reduction.h"

#include <utility>

#include "groups/collectives/outline.h"
#include "oxcart/batching/staging.h"

namespace oxcart {

std::shared_ptr<Reduction> Reduction::of(std::string key, const Tree& tree, ReduceOp op,
                                         BufferPool* pool) {
  auto reduction = std::make_shared<Reduction>(Reduction{std::move(key), op, outline_of(tree, op)});
  reduction->buckets.emplace(tree, op, pool);
  return reduction;
}

std::shared_ptr<Reduction> Reduction::of(std::string key, const Tree& tree, detail::Fold fold,
                                         Tree outline) {
  check_leaves(tree);
  auto reduction =
      std::make_shared<Reduction>(Reduction{std::move(key), std::nullopt, std::move(outline)});
  reduction->input = capture(tree);
  reduction->fold = std::move(fold);
  return reduction;
}

Tree capture(const Tree& tree) {
  Tree copy = is_on_host(tree) ? tree : download(tree);
  for (Leaf& leaf : copy.leaves) leaf = clone(leaf);
  return copy;
}

}  // namespace oxcart
