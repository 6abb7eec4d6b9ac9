#pragma once

#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

namespace oxcart {

/// Calls `copy_part(i)` for each `i` below `parts`, on that many threads, of which the caller is
/// one. It must not throw. The threads end with the copy, since a pool such as OpenMP's hangs in a
/// forked child.
template <typename CopyPart>
void copy_on_threads(std::int64_t parts, const CopyPart& copy_part) {
  std::vector<std::jthread> helpers;
  helpers.reserve(parts - 1);
  for (std::int64_t part = 1; part < parts; ++part) {
    try {
      helpers.emplace_back(copy_part, part);
    } catch (const std::system_error&) {
      copy_part(part);
    }
  }
  copy_part(0);
}

}  // namespace oxcart
