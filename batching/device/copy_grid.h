#pragma once

#include <cstdint>

// What each thread of the copy kernel does. It also compiles for the CPU, where tests run it over
// a launch's whole grid.
//
// A copy is a row of *words*, as wide as its alignment allows, cut into *tiles*. A warp takes one
// tile at a time: its lanes touch neighbouring words, and load several before they store any.

#ifdef __CUDACC__
#define OXCART_ANYWHERE __host__ __device__ __forceinline__
#define OXCART_UNROLL _Pragma("unroll")
#else
#define OXCART_ANYWHERE inline
#define OXCART_UNROLL
#endif

namespace oxcart::grid {

inline constexpr int kLanes = 32;
inline constexpr int kWordsPerLane = 8;
inline constexpr int kTileWords = kLanes * kWordsPerLane;
inline constexpr int kWarpsPerBlock = 8;
inline constexpr int kThreadsPerBlock = kLanes * kWarpsPerBlock;
inline constexpr std::int64_t kMaxBlocks = 1 << 20;  // Past this, warps take several tiles each.

struct alignas(16) WideWord {
  std::uint64_t low;
  std::uint64_t high;
};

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

/// The table is `copies` of `Copy`, by rising `first_tile`, and then their `Dim`s.
struct TableSize {
  std::int64_t copies;
  std::int64_t tiles;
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
  const std::int64_t in_run = split_off(word, copy.words_per_run) * copy.word_bytes;
  Offsets offsets{in_run, in_run};
  for (int i = 0; i < copy.dim_count; ++i) {
    const Dim& dim = dims[copy.first_dim + i];
    const std::int64_t index = split_off(word, dim.size);
    offsets.target += index * dim.target_stride;
    offsets.source += index * dim.source_stride;
  }
  return offsets;
}

// The common case: one run, so no division.
template <typename Word>
OXCART_ANYWHERE void copy_run(const Copy& copy, std::int64_t first) {
  const Word* source = reinterpret_cast<const Word*>(copy.source) + first;
  Word* target = reinterpret_cast<Word*>(copy.target) + first;
  const std::int64_t left = copy.words - first;
  Word words[kWordsPerLane] = {};
  OXCART_UNROLL
  for (int i = 0; i < kWordsPerLane; ++i) {
    if (i * kLanes < left) words[i] = source[i * kLanes];
  }
  OXCART_UNROLL
  for (int i = 0; i < kWordsPerLane; ++i) {
    if (i * kLanes < left) target[i * kLanes] = words[i];
  }
}

template <typename Word>
OXCART_ANYWHERE void run_lane(const Copy& copy, const Dim* dims, std::int64_t first, Word fill) {
  if (copy.source != nullptr && copy.dim_count == 0) return copy_run<Word>(copy, first);
  const std::int64_t end = first + kTileWords < copy.words ? first + kTileWords : copy.words;
  for (std::int64_t word = first; word < end; word += kLanes) {
    const Offsets at =
        copy.dim_count == 0 ? Offsets{word * copy.word_bytes, 0} : locate(copy, dims, word);
    *reinterpret_cast<Word*>(copy.target + at.target) =
        copy.source != nullptr ? *reinterpret_cast<const Word*>(copy.source + at.source) : fill;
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
    const std::int64_t first = (tile - copy.first_tile) * kTileWords + thread % kLanes;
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
