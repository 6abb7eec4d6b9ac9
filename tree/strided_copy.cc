#include "oxcart/tree/detail/strided_copy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "oxcart/base/copy_threads.h"
#include "oxcart/tree/detail/framework.h"

namespace oxcart {
namespace {

using Dim = StridedCopy::Dim;

// Starting a thread costs about as much as copying a fifth of this.
constexpr std::int64_t kBytesPerThread = 4 << 20;
constexpr std::int64_t kMaxThreads = 8;  // More would only queue for memory.
constexpr auto kPatternBytes = static_cast<std::int64_t>(sizeof(Pattern));

// Calls `write(target offset, source offset)` for each run.
template <typename Write>
void for_each_run(std::span<const Dim> dims, std::int64_t target, std::int64_t source,
                  const Write& write) {
  const Dim outer = dims.back();
  if (dims.size() == 1) {
    for (std::int64_t i = 0; i < outer.size; ++i) {
      write(target + i * outer.target_stride, source + i * outer.source_stride);
    }
    return;
  }
  for (std::int64_t i = 0; i < outer.size; ++i) {
    for_each_run(dims.first(dims.size() - 1), target + i * outer.target_stride,
                 source + i * outer.source_stride, write);
  }
}

template <typename Write>
void for_each_run(const StridedCopy& copy, const Write& write) {
  if (copy.dims.empty()) return write(0, 0);
  for_each_run({copy.dims.data(), copy.dims.size()}, 0, 0, write);
}

// A run of a size known here compiles to one move.
template <std::int64_t Run>
void copy_runs(const StridedCopy& copy) {
  for_each_run(copy, [target = copy.target, source = copy.source, run = copy.run](
                         std::int64_t to, std::int64_t from) {
    std::memcpy(target + to, source + from, Run > 0 ? Run : run);
  });
}

// Runs that each fit a core's cache, in a target that does not, such as one item's rows in a large
// time-major batch.
bool is_scattered(const StridedCopy& copy) {
  constexpr std::int64_t kShortestRun = 4 << 10;
  constexpr std::int64_t kLongestRun = 1 << 20;
  constexpr std::int64_t kPastTheCache = 8 << 20;
  if (copy.run < kShortestRun || copy.run > kLongestRun || copy.dims.empty()) return false;
  const Dim outer = copy.dims.back();
  return outer.size * outer.target_stride >= kPastTheCache;
}

// memcpy sees only one run, so it takes the memory to be cached, and then waits for each line.
void copy_with_prefetch(char* target, const char* source, std::int64_t bytes) {
  constexpr std::int64_t kLine = 64;
  constexpr std::int64_t kAhead = 16 * kLine;
  for (; bytes > kAhead; bytes -= kLine, target += kLine, source += kLine) {
    __builtin_prefetch(source + kAhead);
    __builtin_prefetch(target + kAhead, 1);
    std::memcpy(target, source, kLine);
  }
  std::memcpy(target, source, bytes);
}

void copy_scattered_runs(const StridedCopy& copy) {
  for_each_run(copy, [&](std::int64_t to, std::int64_t from) {
    copy_with_prefetch(copy.target + to, copy.source + from, copy.run);
  });
}

void fill_runs(const StridedCopy& copy) {
  for_each_run(copy, [&](std::int64_t to, std::int64_t /*from*/) {
    fill_on_host(copy.target + to, copy.run, copy.pattern);
  });
}

void execute(const StridedCopy& copy) {
  if (copy.source == nullptr) return fill_runs(copy);
  if (is_scattered(copy)) return copy_scattered_runs(copy);
  switch (copy.run) {
    case 1:
      return copy_runs<1>(copy);
    case 2:
      return copy_runs<2>(copy);
    case 4:
      return copy_runs<4>(copy);
    case 8:
      return copy_runs<8>(copy);
    default:
      return copy_runs<0>(copy);
  }
}

// One of `parts` slices of a copy's outermost dim.
StridedCopy slice(StridedCopy copy, std::int64_t part, std::int64_t parts) {
  Dim bytes{copy.run, 1, 1};
  Dim& outer = copy.dims.empty() ? bytes : copy.dims.back();
  const std::int64_t step = copy.dims.empty() ? kPatternBytes : 1;  // Keeps a fill in phase.
  const auto edge = [&](std::int64_t at) {
    return at == parts ? outer.size : outer.size / step * at / parts * step;
  };
  const std::int64_t start = edge(part);
  outer.size = edge(part + 1) - start;
  copy.target += start * outer.target_stride;
  if (copy.source != nullptr) copy.source += start * outer.source_stride;
  copy.run = bytes.size;
  return copy;
}

}  // namespace

std::int64_t copy_threads_for(std::int64_t bytes) {
  const std::int64_t wanted = std::min(bytes / kBytesPerThread, kMaxThreads);
  return wanted > 1 ? std::min(wanted, Framework::current().thread_count()) : 1;
}

void fill_on_host(char* target, std::int64_t bytes, const Pattern& pattern) {
  const auto [low, high] = std::bit_cast<std::array<std::uint64_t, 2>>(pattern);
  if (low == high && low == std::rotl(low, 8)) {  // All its bytes are alike.
    std::memset(target, pattern[0], bytes);
    return;
  }
  for (; bytes >= kPatternBytes; bytes -= kPatternBytes, target += kPatternBytes) {
    std::memcpy(target, pattern.data(), kPatternBytes);
  }
  std::memcpy(target, pattern.data(), bytes);
}

void run_on_host(std::span<const StridedCopy> copies, std::int64_t bytes) {
  if (const std::int64_t threads = copy_threads_for(bytes); threads > 1) {
    copy_on_threads(threads, [copies, threads](std::int64_t part) {
      for (const StridedCopy& copy : copies) execute(slice(copy, part, threads));
    });
  } else {
    for (const StridedCopy& copy : copies) execute(copy);
  }
}

}  // namespace oxcart
