#include "oxcart/base/available_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "oxcart/base/cores.h"

namespace oxcart {
namespace {

// The number after the word `key`.
std::int64_t number_after(const std::filesystem::path& file, std::string_view key,
                          std::int64_t fallback) {
  std::ifstream words(file);
  for (std::string word; words >> word;) {
    if (std::int64_t number = 0; word == key && words >> number) return number;
  }
  return fallback;
}

}  // namespace

std::int64_t available_memory(const std::filesystem::path& root) {
  constexpr std::int64_t kUnknown = std::numeric_limits<std::int64_t>::max() / 1024;
  std::int64_t bytes = 1024 * number_after(root / "proc/meminfo", "MemAvailable:", kUnknown);
  for (const std::filesystem::path& folder : control_groups("memory", root)) {
    std::int64_t limit = 0;  // With none, the file says "max" or a vast number.
    std::ifstream(folder / "memory.max") >> limit;
    std::ifstream(folder / "memory.limit_in_bytes") >> limit;
    if (limit <= 0) continue;
    // Cached files count against the limit too, but give way.
    const std::filesystem::path usage = folder / "memory.stat";
    bytes = std::min(bytes,
                     limit - number_after(usage, "anon", 0) - number_after(usage, "total_rss", 0));
  }
  return bytes;
}

}  // namespace oxcart
