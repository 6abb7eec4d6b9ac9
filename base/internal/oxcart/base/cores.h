#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace oxcart {

/// The folders of this process's control groups for a controller such as "cpu", of either version,
/// and of those above them.
std::vector<std::filesystem::path> control_groups(const std::string& controller,
                                                  const std::filesystem::path& root);

/// A control group, of either version, that has a CPU quota.
struct LimitedGroup {
  std::filesystem::path folder;
  std::int64_t cores;  ///< Rounded up.
};

/// Among this process's groups and those above them.
std::vector<LimitedGroup> limited_groups(const std::filesystem::path& root = "/");

/// How many threads can run at once: the cores that this one may use, or the least of the quotas.
std::int64_t usable_cores(const std::vector<LimitedGroup>& groups);
/// Under the quotas that the process had when it first asked.
std::int64_t usable_cores();

}  // namespace oxcart
