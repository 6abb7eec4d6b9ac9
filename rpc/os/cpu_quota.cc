#include "os/cpu_quota.h"

#include <fstream>
#include <string>

#include "oxcart/base/cores.h"

namespace oxcart::rpc {

namespace fs = std::filesystem;

CpuQuota::CpuQuota(const fs::path& root) {
  for (const LimitedGroup& group : limited_groups(root)) {
    statistics_.push_back(group.folder / "cpu.stat");
  }
}

std::uint64_t CpuQuota::times_exhausted() const {
  std::uint64_t total = 0;
  for (const fs::path& path : statistics_) {
    std::ifstream file(path);
    std::uint64_t count = 0;
    for (std::string key; file >> key >> count;) total += key == "nr_throttled" ? count : 0;
  }
  return total;
}

}  // namespace oxcart::rpc
