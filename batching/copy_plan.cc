#include "oxcart/batching/copy_plan.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <thread>
#include <vector>

namespace oxcart {
namespace {

using Copy = CopyPlan::Copy;
using Dim = CopyPlan::Dim;

// Starting a thread costs about as much as copying a fifth of this.
constexpr std::int64_t kBytesPerThread = 4 << 20;
constexpr std::int64_t kMaxThreads = 8;  // More would only queue for memory.

// A run of a size known here compiles to one move.
template <std::int64_t kRun>
void copy_row(char* target, const char* source, std::int64_t run, Dim dim) {
  for (std::int64_t i = 0; i < dim.size; ++i) {
    std::memcpy(target + i * dim.target_stride, source + i * dim.source_stride,
                kRun > 0 ? kRun : run);
  }
}

void copy_dims(char* target, const char* source, std::int64_t run, std::span<const Dim> dims) {
  if (dims.empty()) {
    std::memcpy(target, source, run);
  } else if (dims.size() == 1) {
    const auto row = run == 1   ? copy_row<1>
                     : run == 2 ? copy_row<2>
                     : run == 4 ? copy_row<4>
                     : run == 8 ? copy_row<8>
                                : copy_row<0>;
    row(target, source, run, dims[0]);
  } else {
    const Dim outer = dims.back();
    for (std::int64_t i = 0; i < outer.size; ++i) {
      copy_dims(target + i * outer.target_stride, source + i * outer.source_stride, run,
                dims.first(dims.size() - 1));
    }
  }
}

void execute(const Copy& copy) {
  copy_dims(copy.target, copy.source, copy.run, {copy.dims.data(), copy.dims.size()});
}

// One of `parts` slices of a copy's outermost dim.
Copy slice(Copy copy, std::int64_t part, std::int64_t parts) {
  Dim bytes{copy.run, 1, 1};
  Dim& outer = copy.dims.empty() ? bytes : copy.dims.back();
  const std::int64_t start = outer.size * part / parts;
  outer.size = outer.size * (part + 1) / parts - start;
  copy.target += start * outer.target_stride;
  copy.source += start * outer.source_stride;
  copy.run = bytes.size;
  return copy;
}

void execute_on_threads(std::span<const Copy> copies, std::int64_t threads) {
  const auto work = [copies, threads](std::int64_t part) {
    for (const Copy& copy : copies) execute(slice(copy, part, threads));
  };
  // Not torch's OpenMP pool, which hangs in a forked child once the parent has used it.
  std::vector<std::jthread> helpers;
  helpers.reserve(threads);
  for (std::int64_t part = 1; part < threads; ++part) {
    try {
      helpers.emplace_back(work, part);
    } catch (const std::system_error&) {
      work(part);
    }
  }
  work(0);
}

}  // namespace

void CopyPlan::add(char* target, c10::IntArrayRef target_strides, const char* source,
                   c10::IntArrayRef source_strides, c10::IntArrayRef sizes, std::int64_t itemsize) {
  Copy copy{target, source, itemsize, {}};
  std::int64_t bytes = itemsize;
  for (std::size_t i = sizes.size(); i-- > 0;) {
    const Dim dim{sizes[i], target_strides[i], source_strides[i]};
    bytes *= dim.size;
    if (dim.size == 1) continue;
    Dim run{copy.run, 1, 1};
    Dim& inner = copy.dims.empty() ? run : copy.dims.back();
    if (dim.target_stride == inner.size * inner.target_stride &&
        dim.source_stride == inner.size * inner.source_stride) {
      inner.size *= dim.size;
      copy.run = run.size;
    } else {
      copy.dims.push_back(dim);
    }
  }
  if (bytes == 0) return;
  bytes_ += bytes;
  copies_.push_back(std::move(copy));
}

void CopyPlan::run() {
  const std::int64_t wanted = std::min(bytes_ / kBytesPerThread, kMaxThreads);
  if (wanted > 1 && at::get_num_threads() > 1) {
    execute_on_threads(copies(), std::min<std::int64_t>(wanted, at::get_num_threads()));
  } else {
    for (const Copy& copy : copies_) execute(copy);
  }
  copies_.clear();
  bytes_ = 0;
}

}  // namespace oxcart
