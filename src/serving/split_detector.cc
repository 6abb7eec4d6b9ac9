#include "serving/split_detector.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

namespace oxcart {
namespace {

std::optional<std::string> differing_leaf(const BatchedCall& a, const BatchedCall& b) {
  const std::span<const std::size_t> left = a.arguments().structure.sorted_leaves();
  const std::span<const std::size_t> right = b.arguments().structure.sorted_leaves();
  for (std::size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    const Value* ours = std::get_if<Value>(&a.arguments().leaves[left[i]]);
    const Value* theirs = std::get_if<Value>(&b.arguments().leaves[right[i]]);
    if (ours != nullptr && theirs != nullptr && must_match(*ours, a.rules()[left[i]].values) &&
        !identical(*ours, *theirs)) {
      return a.arguments().structure.leaf_path(left[i]);
    }
  }
  return std::nullopt;
}

}  // namespace

void SplitDetector::observe(const std::shared_ptr<BatchedCall>& call, Fingerprint print,
                            bool others_wait) {
  if (splits_ == kSplitsBeforeWarning) return;
  const bool split =
      others_wait && print.form == previous_print_.form && print.whole != previous_print_.whole;
  const std::shared_ptr<BatchedCall> previous = split ? previous_.lock() : nullptr;
  previous_ = call;
  previous_print_ = print;
  if (!previous || ++splits_ < kSplitsBeforeWarning) return;
  if (const std::optional<std::string> path = differing_leaf(*previous, *call)) {
    warning_ = fmt::format(
        R"(calls to '{0}' keep going into separate batches, because their plain value '{1}' )"
        R"(differs. To batch them together, pass values={{"{1}": "each"}} to Batching, or )"
        R"("stack" for a number)",
        function_, *path);
  }
}

}  // namespace oxcart
