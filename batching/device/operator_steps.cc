#include <algorithm>
#include <array>
#include <bit>

#include "device/copy_table.h"
#include "oxcart/batching/device_copies.h"

namespace oxcart {
namespace {

// The words of one side of a copy, as integers. A wide word is a last dim of two.
Array words_at(const char* data, const grid::Copy& copy, std::span<const grid::Dim> dims,
               std::int64_t grid::Dim::* stride, ArrayDevice device) {
  constexpr std::array kIntegers{ElementType::kInt8, ElementType::kInt16, ElementType::kInt32,
                                 ElementType::kInt64};
  const auto itemsize = std::min<unsigned>(copy.word_bytes, sizeof(std::int64_t));
  Array words = Array::over(ArrayKind::kTensor, DType::of(kIntegers.at(std::countr_zero(itemsize))),
                            {copy.words_per_run, copy.word_bytes / itemsize}, data);
  words.device = device;
  for (const grid::Dim& dim : dims.subspan(copy.first_dim, copy.dim_count)) {
    words.sizes.insert(words.sizes.begin(), dim.size);
    words.strides.insert(words.strides.begin(), dim.*stride);
  }
  return words;
}

void add_fill(const Array& target, grid::WideWord pattern, std::vector<OperatorStep>& steps) {
  const auto unused_bits = static_cast<int>(64 - 8 * target.dtype.itemsize);
  steps.push_back(
      {target, std::nullopt, static_cast<std::int64_t>(pattern.low << unused_bits) >> unused_bits});
  if (target.sizes.back() == 2 && pattern.high != pattern.low) {
    steps.push_back({target.select(target.rank() - 1, 1), std::nullopt,
                     static_cast<std::int64_t>(pattern.high)});
  }
}

}  // namespace

std::vector<OperatorStep> operator_steps(std::span<const StridedCopy> copies, ArrayDevice device) {
  const CopyTable table(copies);
  std::vector<OperatorStep> steps;
  steps.reserve(table.copies().size());
  for (const grid::Copy& copy : table.copies()) {
    const Array target =
        words_at(copy.target, copy, table.dims(), &grid::Dim::target_stride, device);
    if (copy.source == nullptr) {
      add_fill(target, copy.pattern, steps);
    } else {
      steps.push_back(
          {target, words_at(copy.source, copy, table.dims(), &grid::Dim::source_stride, device)});
    }
  }
  return steps;
}

}  // namespace oxcart
