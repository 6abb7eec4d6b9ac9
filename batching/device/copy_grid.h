#pragma once

#include <cstdint>

#include "oxcart/batching/kernel_launcher.h"

// What each thread of the copy kernel does. It also compiles for the CPU, where tests run it over
// a launch's whole grid.
//
// A copy is a row of *words*, as wide as its alignment allows, cut into *tiles*. A warp takes one
// tile at a time: its lanes touch neighbouring words, and load several before they store any.

#ifdef __CUDACC__
#define OXCART_ANYWHERE __host__ __device__ __forceinline__
#define OXCART_UNROLL _Pragma("unroll")
#define OXCART_ROLLED _Pragma("unroll 1")
#else
#define OXCART_ANYWHERE inline
#define OXCART_UNROLL
#define OXCART_ROLLED
#endif

namespace oxcart::grid {

inline constexpr int kLanes = 32;
inline constexpr int kWarpsPerBlock = 8;
inline constexpr int kThreadsPerBlock = kLanes * kWarpsPerBlock;
inline constexpr std::int64_t kMaxBlocks = 1 << 20;  // Past this, warps take several tiles each.

struct alignas(16) WideWord {
  std::uint64_t low;
  std::uint64_t high;
};

// Bandwidth needs many bytes in flight, so a lane takes more of the narrower words.
OXCART_ANYWHERE constexpr int words_per_lane(int word_bytes) { return word_bytes >= 8 ? 8 : 16; }
OXCART_ANYWHERE constexpr int tile_words(int word_bytes) {
  return kLanes * words_per_lane(word_bytes);
}

struct Dim {
  std::int64_t size;
  std::int64_t target_stride;
  std::int64_t source_stride;
};

struct Copy {
  WideWord pattern;
  char* target;
  const char* source;  ///< Null for a fill.
  std::int64_t first_tile;
  std::int64_t words;
  std::int64_t words_per_run;
  std::int32_t first_dim;
  std::int16_t dim_count;
  std::int16_t word_bytes;
};

constexpr std::int64_t blocks_for(TableSize size) {
  const std::int64_t blocks = (size.tiles + kWarpsPerBlock - 1) / kWarpsPerBlock;
  return blocks < kMaxBlocks ? blocks : kMaxBlocks;
}

struct Offsets {
  std::int64_t target;
  std::int64_t source;
};

// Divides `index` by `size`, and returns the remainder. A GPU divides 32 bits far faster than 64.
OXCART_ANYWHERE std::int64_t split_off(std::int64_t& index, std::int64_t size) {
  const std::int64_t whole = index;
  index = (index | size) >> 32 == 0
              ? static_cast<std::uint32_t>(index) / static_cast<std::uint32_t>(size)
              : index / size;
  return whole - index * size;
}

OXCART_ANYWHERE Offsets locate(const Copy& copy, const Dim* dims, std::int64_t word) {
  if (copy.dim_count == 0) return {word * copy.word_bytes, word * copy.word_bytes};
  const std::int64_t in_run = split_off(word, copy.words_per_run) * copy.word_bytes;
  Offsets offsets{in_run, in_run};
  OXCART_ROLLED
  for (int i = 0; i < copy.dim_count; ++i) {
    const Dim& dim = dims[copy.first_dim + i];
    const std::int64_t index = i + 1 < copy.dim_count ? split_off(word, dim.size) : word;
    offsets.target += index * dim.target_stride;
    offsets.source += index * dim.source_stride;
  }
  return offsets;
}

// The common case: one run, so no division.
template <typename Word>
OXCART_ANYWHERE void copy_run(const Copy& copy, std::int64_t first, int span) {
  constexpr int kWords = words_per_lane(sizeof(Word));
  const Word* source = reinterpret_cast<const Word*>(copy.source) + first;
  Word* target = reinterpret_cast<Word*>(copy.target) + first;
  Word words[kWords] = {};
  OXCART_UNROLL
  for (int i = 0; i < kWords; ++i) {
    if (i * kLanes < span) words[i] = source[i * kLanes];
  }
  OXCART_UNROLL
  for (int i = 0; i < kWords; ++i) {
    if (i * kLanes < span) target[i * kLanes] = words[i];
  }
}

// Fewer words at a time, since each needs registers for its address too.
template <typename Word>
OXCART_ANYWHERE void copy_strided(const Copy& copy, const Dim* dims, std::int64_t first, int span) {
  constexpr int kWords = 4;
  OXCART_ROLLED
  for (; span > 0; span -= kWords * kLanes, first += kWords * kLanes) {
    Word words[kWords] = {};
    std::int64_t targets[kWords] = {};
    OXCART_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (i * kLanes >= span) continue;
      const Offsets at = locate(copy, dims, first + i * kLanes);
      words[i] = *reinterpret_cast<const Word*>(copy.source + at.source);
      targets[i] = at.target;
    }
    OXCART_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (i * kLanes < span) *reinterpret_cast<Word*>(copy.target + targets[i]) = words[i];
    }
  }
}

// The lane's words are every `kLanes`th of the `span` that begin at `first`.
template <typename Word>
OXCART_ANYWHERE void run_lane(const Copy& copy, const Dim* dims, std::int64_t first, Word fill) {
  constexpr int kTile = tile_words(sizeof(Word));
  const int span = copy.words - first < kTile ? static_cast<int>(copy.words - first) : kTile;
  if (copy.source == nullptr) {
    OXCART_ROLLED
    for (int i = 0; i < span; i += kLanes) {
      *reinterpret_cast<Word*>(copy.target + locate(copy, dims, first + i).target) = fill;
    }
  } else if (copy.dim_count == 0) {
    copy_run<Word>(copy, first, span);
  } else {
    copy_strided<Word>(copy, dims, first, span);
  }
}

OXCART_ANYWHERE const Copy& owner_of(const Copy* copies, std::int64_t count, std::int64_t tile) {
  while (count > 1) {
    const std::int64_t half = count / 2;
    if (copies[half].first_tile <= tile) copies += half;
    count -= half;
  }
  return *copies;
}

OXCART_ANYWHERE void run_thread(const void* table, TableSize size, std::int64_t blocks,
                                std::int64_t block, int thread) {
  const auto* copies = static_cast<const Copy*>(table);
  const auto* dims = reinterpret_cast<const Dim*>(copies + size.copies);
  for (std::int64_t tile = block * kWarpsPerBlock + thread / kLanes; tile < size.tiles;
       tile += blocks * kWarpsPerBlock) {
    const Copy copy = owner_of(copies, size.copies, tile);
    const std::int64_t first =
        (tile - copy.first_tile) * tile_words(copy.word_bytes) + thread % kLanes;
    if (first >= copy.words) continue;
    switch (copy.word_bytes) {
      case 1:
        run_lane(copy, dims, first, static_cast<std::uint8_t>(copy.pattern.low));
        break;
      case 2:
        run_lane(copy, dims, first, static_cast<std::uint16_t>(copy.pattern.low));
        break;
      case 4:
        run_lane(copy, dims, first, static_cast<std::uint32_t>(copy.pattern.low));
        break;
      case 8:
        run_lane(copy, dims, first, copy.pattern.low);
        break;
      default:
        run_lane(copy, dims, first, copy.pattern);
    }
  }
}

}  // namespace oxcart::grid
