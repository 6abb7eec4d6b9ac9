#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <bit>

#include "device/backend.h"
#include "device/copy_table.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

// The words of one side of a copy, as integers. A wide word is a last dim of two.
at::Tensor words_at(const char* data, const grid::Copy& copy, std::span<const grid::Dim> dims,
                    std::int64_t grid::Dim::* stride, c10::Device device) {
  constexpr std::array kIntegers{c10::kChar, c10::kShort, c10::kInt, c10::kLong};
  const std::int64_t itemsize = std::min<std::int64_t>(copy.word_bytes, sizeof(std::int64_t));
  const std::int64_t per_word = copy.word_bytes / itemsize;
  Shape sizes{copy.words_per_run, per_word};
  Shape strides{per_word, 1};
  for (const grid::Dim& dim : dims.subspan(copy.first_dim, copy.dim_count)) {
    sizes.insert(sizes.begin(), dim.size);
    strides.insert(strides.begin(), dim.*stride / itemsize);
  }
  const c10::ScalarType type = kIntegers.at(std::countr_zero(static_cast<std::uint64_t>(itemsize)));
  return at::for_blob(const_cast<char*>(data), sizes)
      .strides(strides)
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

void fill(const at::Tensor& target, const grid::Copy& copy) {
  const auto unused_bits = static_cast<int>(64 - 8 * target.element_size());
  const auto low = static_cast<std::int64_t>(copy.pattern.low << unused_bits) >> unused_bits;
  target.fill_(low);
  if (target.size(-1) == 2 && copy.pattern.high != copy.pattern.low) {
    target.select(-1, 1).fill_(static_cast<std::int64_t>(copy.pattern.high));
  }
}

}  // namespace

void run_with_operators(std::span<const CopyPlan::Copy> copies, Device where) {
  const c10::Device device = torch_device(where);
  const CopyTable table(copies);
  for (const grid::Copy& copy : table.copies()) {
    const at::Tensor target =
        words_at(copy.target, copy, table.dims(), &grid::Dim::target_stride, device);
    if (copy.source == nullptr) {
      fill(target, copy);
    } else {
      target.copy_(words_at(copy.source, copy, table.dims(), &grid::Dim::source_stride, device));
    }
  }
}

}  // namespace oxcart
