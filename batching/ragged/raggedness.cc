#include "oxcart/batching/raggedness.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "oxcart/tree/errors.h"

namespace oxcart {
namespace {

constexpr std::int64_t kLargestSize = std::int64_t{1} << 48;  // Rounding up must not overflow.

std::int64_t entry(const Shape& entries, std::size_t index) {
  return entries[entries.size() == 1 ? 0 : index];
}

}  // namespace

void Pad::validate() const {
  const auto in = [](std::int64_t lowest) {
    return [lowest](std::int64_t size) { return size >= lowest && size <= kLargestSize; };
  };
  if (multiple_of.empty() || !std::ranges::all_of(multiple_of, in(1))) {
    throw std::invalid_argument("multiple_of must be 1 to 2**48, not " + describe(multiple_of));
  }
  if (!std::ranges::all_of(length, in(-kLargestSize))) {
    throw std::invalid_argument("length must be at most 2**48, not " + describe(length));
  }
}

Shape Pad::dims_for(std::int64_t rank) const {
  Shape resolved = dims ? *dims : Shape(rank);
  if (!dims) std::iota(resolved.begin(), resolved.end(), 0);
  for (auto* dim = resolved.begin(); dim != resolved.end(); ++dim) {
    if (*dim < -rank || *dim >= rank) {
      throw BatchError(fmt::format("dims has {}, but an item has {} dims", *dim, rank));
    }
    if (*dim < 0) *dim += rank;
    if (std::find(resolved.begin(), dim, *dim) != dim) {
      throw BatchError(fmt::format("dims {} has dim {} twice", describe(*dims), *dim));
    }
  }
  for (const Shape* entries : {&multiple_of, &length}) {
    if (entries->size() <= 1 || entries->size() == resolved.size()) continue;
    throw BatchError(fmt::format("{} {} needs one entry, or one for each of the dims {}",
                                 entries == &length ? "length" : "multiple_of", describe(*entries),
                                 describe(resolved)));
  }
  return resolved;
}

std::optional<std::int64_t> Pad::length_of(std::size_t index) const {
  if (length.empty() || entry(length, index) < 0) return std::nullopt;
  return entry(length, index);
}

std::optional<std::int64_t> Pad::padded_size(std::size_t index, std::int64_t size) const {
  const std::int64_t wanted = length_of(index).value_or(size);
  if (size > wanted || size > kLargestSize) return std::nullopt;
  const std::int64_t step = entry(multiple_of, index);
  return (wanted + step - 1) / step * step;
}

std::int64_t Raggedness::mask_rank() const {
  std::int64_t last = batch_dim;
  for (const std::int64_t dim : dims) last = std::max(last, data_dim(dim));
  return last + 1;
}

}  // namespace oxcart
