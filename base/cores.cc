#include "oxcart/base/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>

namespace oxcart {

std::vector<std::filesystem::path> control_groups(const std::string& controller,
                                                  const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders;
  // A line is "ID:CONTROLLERS:PATH", and version 2 names no controllers. A container may see its
  // own group as the root, whatever the path says, so every level is tried.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const auto& name : std::filesystem::path(path).relative_path()) {
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

std::vector<LimitedGroup> limited_groups(const std::filesystem::path& root) {
  std::vector<LimitedGroup> limited;
  for (const std::filesystem::path& folder : control_groups("cpu", root)) {
    std::int64_t quota = 0;  // With none, the file says "max" or -1.
    std::int64_t period = 100'000;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) limited.push_back({folder, (quota + period - 1) / period});
  }
  return limited;
}

std::int64_t usable_cores(const std::vector<LimitedGroup>& groups) {
  std::array<cpu_set_t, 8> allowed{};  // The kernel refuses a set that is smaller than its own.
  sched_getaffinity(0, sizeof allowed, allowed.data());
  std::int64_t cores = std::max(CPU_COUNT_S(sizeof allowed, allowed.data()), 1);
  for (const LimitedGroup& group : groups) cores = std::min(cores, group.cores);
  return cores;
}

std::int64_t usable_cores() {
  static const auto* const groups = new auto(limited_groups());  // Threads may outlive `main`.
  return usable_cores(*groups);
}

}  // namespace oxcart
