#include "os/cpu_quota.h"

#include <fstream>
#include <string>

namespace oxcart::rpc {

namespace fs = std::filesystem;

// A line is "ID:CONTROLLERS:PATH", and version 2 names no controllers. A container may see its own
// group as the root, whatever the path says, so every level is tried.
CpuQuota::CpuQuota(const fs::path& root) {
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    fs::path group = root / "sys/fs/cgroup" / controllers;
    add_if_limited(group);
    for (const fs::path& name : fs::path(path).relative_path()) add_if_limited(group /= name);
  }
}

void CpuQuota::add_if_limited(const fs::path& group) {
  for (const char* file : {"cpu.max", "cpu.cfs_quota_us"}) {
    std::int64_t quota = 0;  // With none, the file says "max" or -1.
    std::ifstream(group / file) >> quota;
    if (quota > 0) statistics_.push_back(group / "cpu.stat");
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
