#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace oxcart::rpc {

/// The CPU quotas of this process's control groups, of either version, as they were when it was
/// made.
class CpuQuota {
 public:
  explicit CpuQuota(const std::filesystem::path& root = "/");

  bool exists() const { return !statistics_.empty(); }
  /// The periods in which one ran out.
  std::uint64_t times_exhausted() const;

 private:
  std::vector<std::filesystem::path> statistics_;
};

}  // namespace oxcart::rpc
