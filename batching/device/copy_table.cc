#include "device/copy_table.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace oxcart {
namespace {

constexpr std::int64_t kWidest = sizeof(grid::WideWord);
constexpr std::int64_t kWorthAligning = 4096;  // Bytes of a run.

std::int64_t address(const char* pointer) { return reinterpret_cast<std::intptr_t>(pointer); }

}  // namespace

CopyTable::CopyTable(std::span<const StridedCopy> copies) {
  copies_.reserve(copies.size());
  for (const StridedCopy& copy : copies) {
    const bool in_step =
        copy.source == nullptr || (address(copy.target) - address(copy.source)) % kWidest == 0;
    if (!copy.dims.empty() || copy.run < kWorthAligning || !in_step) {
      add(copy, 0, copy.run);
      continue;
    }
    // Odd ends go apart, so that they do not narrow the words of the middle.
    const std::int64_t head = -address(copy.target) & (kWidest - 1);
    const std::int64_t middle = (copy.run - head) / kWidest * kWidest;
    add(copy, 0, head);
    add(copy, head, middle);
    add(copy, head + middle, copy.run - head - middle);
  }
}

void CopyTable::add(const StridedCopy& copy, std::int64_t skip, std::int64_t run) {
  if (run == 0) return;
  char* const target = copy.target + skip;
  const char* const source = copy.source != nullptr ? copy.source + skip : nullptr;
  const auto first_dim = static_cast<std::int32_t>(dims_.size());
  std::int64_t alignments = kWidest | address(target) | address(source) | run;
  std::int64_t runs = 1;
  for (const StridedCopy::Dim& dim : copy.dims) {
    alignments |= dim.target_stride | dim.source_stride;
    runs *= dim.size;
    dims_.push_back({dim.size, dim.target_stride, dim.source_stride});
  }
  const std::int64_t word_bytes = alignments & -alignments;  // The lowest bit that is set.
  const std::int64_t words = runs * (run / word_bytes);
  copies_.push_back({.pattern = std::bit_cast<grid::WideWord>(copy.pattern),
                     .target = target,
                     .source = source,
                     .first_tile = tiles_,
                     .words = words,
                     .words_per_run = run / word_bytes,
                     .first_dim = first_dim,
                     .dim_count = static_cast<std::int16_t>(copy.dims.size()),
                     .word_bytes = static_cast<std::int16_t>(word_bytes)});
  const int tile_words = grid::tile_words(copies_.back().word_bytes);
  tiles_ += (words + tile_words - 1) / tile_words;
}

void CopyTable::write(void* out) const {
  grid::Copy* const end = std::ranges::copy(copies_, static_cast<grid::Copy*>(out)).out;
  std::ranges::copy(dims_, reinterpret_cast<grid::Dim*>(end));
}

}  // namespace oxcart
