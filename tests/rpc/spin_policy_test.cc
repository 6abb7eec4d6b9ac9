#include "link/spin_policy.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "os/cpu_quota.h"
#include "oxcart/base/cores.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

constexpr TimePoint kTrial{1000 * SpinPolicy::kTrialEvery};
constexpr TimePoint kBetween = kTrial + 100ms;

void spin(SpinPolicy& policy, Duration each, int times = 200, bool succeeds = true) {
  for (int i = 0; i < times; ++i) policy.on_spin(kTrial, kTrial + each, succeeds);
}

TEST(SpinPolicy, WithCpuToSpareItAlwaysSpins) {
  SpinPolicy policy;
  spin(policy, 100us);
  EXPECT_TRUE(policy.may_spin(kBetween));
}

TEST(SpinPolicy, ItGivesUpWhileWaitsOutlastAnySpin) {
  SpinPolicy policy;
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(policy.may_spin(kBetween));
    policy.on_slept(2ms);
  }
  EXPECT_FALSE(policy.may_spin(kBetween));
  policy.on_slept(300us);
  EXPECT_TRUE(policy.may_spin(kBetween));
}

TEST(SpinPolicy, PastAQuotaItSpinsOnlyForShortWaitsAndInTrials) {
  SpinPolicy policy;
  policy.on_quota_exhausted(kTrial);
  spin(policy, 2us);
  spin(policy, 50ms, 1);
  EXPECT_TRUE(policy.may_spin(kBetween));

  spin(policy, 30us);
  EXPECT_FALSE(policy.may_spin(kBetween));
  EXPECT_TRUE(policy.may_spin(kTrial + SpinPolicy::kTrialEvery));
  EXPECT_TRUE(policy.may_spin(kBetween + SpinPolicy::kThrottledFor));

  spin(policy, 2us);
  EXPECT_TRUE(policy.may_spin(kBetween));
  spin(policy, 2us, 200, false);
  EXPECT_FALSE(policy.may_spin(kBetween));
}

class CpuQuotas : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }

  const std::filesystem::path root = testing::TempDir() + "quota-" + std::to_string(getpid());
};

TEST_F(CpuQuotas, ThoseOfTheGroupsAboveCountToo) {
  EXPECT_FALSE(CpuQuota(root).exists());
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pod/job/cpu.stat", "nr_throttled 1\n");
  EXPECT_FALSE(CpuQuota(root).exists());
  write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  write("sys/fs/cgroup/pod/cpu.stat", "usage_usec 99\nnr_throttled 7\nthrottled_usec 99\n");
  EXPECT_EQ(CpuQuota(root).times_exhausted(), 7);
}

TEST_F(CpuQuotas, TheLeastOneLimitsTheCores) {
  const auto cores = [&] { return usable_cores(limited_groups(root)); };
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  write("proc/self/cgroup", "2:cpu:/old\n0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "999999000 1000\n");
  EXPECT_EQ(cores(), CPU_COUNT(&allowed));
  write("sys/fs/cgroup/pod/cpu.max", "15000 10000\n");
  EXPECT_EQ(cores(), std::min(2, CPU_COUNT(&allowed)));
  write("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "400000\n");
  write("sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "500000\n");
  EXPECT_EQ(cores(), 1);
}

TEST_F(CpuQuotas, AVersion1ContainerSeesItsGroupAsTheRoot) {
  write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_FALSE(CpuQuota(root).exists());
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.stat", "nr_periods 9\nnr_throttled 4\n");
  EXPECT_EQ(CpuQuota(root).times_exhausted(), 4);
}

}  // namespace
}  // namespace oxcart::rpc
