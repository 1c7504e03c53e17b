#include <kiln/kernel/parallel.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>

#include "src/cpu_quota.h"
#include "src/team_size.h"
#include "support/support.h"

namespace kiln::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::optional<double> quota_with(const std::map<std::string, std::string>& files) {
  const fs::path root = fs::path(::testing::TempDir()) / ("kiln-quota-" + std::to_string(getpid()));
  for (const auto& [path, text] : files) {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  const std::optional<double> quota = detail::cpu_quota(root);
  fs::remove_all(root);
  return quota;
}

std::optional<double> quota_v2(const std::string& own, const std::string& parent) {
  return quota_with(
      {{"proc/self/mountinfo", "1 0 8:1 / / rw - ext4 a rw\n2 1 0:9 / /cg rw shared:4 - cgroup2 none rw\n"},
       {"proc/self/cgroup", "0::/jobs/one\n"},
       {"cg/jobs/one/cpu.max", own},
       {"cg/jobs/other/cpu.max", "1000 100000\n"},
       {"cg/jobs/cpu.max", parent}});
}

TEST(Threads, TheQuotaIsTheLeastOfTheGroupAndThoseAboveIt) {
  EXPECT_EQ(quota_v2("250000 100000\n", "max 100000\n"), 2.5);
  EXPECT_EQ(quota_v2("max 100000\n", "150000 50000\n"), 3);
  EXPECT_EQ(quota_v2("800000 100000\n", "400000 100000\n"), 4);
}

TEST(Threads, MissingOrDamagedFilesMeanNoQuota) {
  EXPECT_EQ(quota_with({}), std::nullopt);
  for (const char* text : {"max 100000\n", "", "100000\n", "100000 0\n", "-5 100000\n", "much"})
    EXPECT_EQ(quota_v2(text, text), std::nullopt) << text;
}

TEST(Threads, AContainerOfVersion1SeesItsOwnGroupAtTheMount) {
  const auto quota_v1 = [](const std::string& time) {
    return quota_with({{"proc/self/mountinfo",
                        "3 1 0:8 /box/7 /cg/set rw - cgroup cgroup rw,cpuset\n"
                        "4 1 0:9 /box/7 /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"},
                       {"proc/self/cgroup", "5:cpuset:/box/7\n4:cpu,cpuacct:/box/7/inner\n0::/\n"},
                       {"cg/set/cpu.cfs_quota_us", "1000\n"},
                       {"cg/set/cpu.cfs_period_us", "100000\n"},
                       {"cg/cpu/inner/cpu.cfs_quota_us", time},
                       {"cg/cpu/inner/cpu.cfs_period_us", "100000\n"}});
  };
  EXPECT_EQ(quota_v1("300000\n"), 3);
  EXPECT_EQ(quota_v1("-1\n"), std::nullopt);
}

TEST(Threads, TheDefaultFollowsTheSettingThenTheAffinityAndTheQuota) {
  using detail::default_thread_count;
  EXPECT_EQ(default_thread_count(nullptr, 16, {}), 16);
  EXPECT_EQ(default_thread_count(nullptr, 16, 2.5), 2);
  EXPECT_EQ(default_thread_count(nullptr, 16, 0.2), 1);
  EXPECT_EQ(default_thread_count(nullptr, 4, 1e30), 4);
  EXPECT_EQ(default_thread_count("6,2", 4, 2), 6);
  for (const char* setting : {"", "0", "-3", "many"}) EXPECT_EQ(default_thread_count(setting, 4, {}), 4) << setting;
}

/// A team of up to 8 threads, on a clock of its own.
struct Team {
  detail::TeamSize size;
  detail::TeamSize::Time now{};

  int after(int loops, std::chrono::microseconds work, std::chrono::microseconds wait) {
    for (int i = 0; i < loops; ++i) size.note_loop(8, wait, now += work + wait);
    return size.of(8);
  }
};

TEST(Threads, ATeamKeepsItsSizeThroughRareStallsAndOneLongPause) {
  Team team;
  EXPECT_EQ(team.after(1000, 10us, 500us), 8);
  EXPECT_EQ(team.after(1000, 20ms, 4ms), 8);
  EXPECT_EQ(team.after(1, 10us, 60s), 8);
}

TEST(Threads, ATeamShrinksWhileItStallsAndGrowsAgainAfterwards) {
  Team team;
  EXPECT_EQ(team.after(10, 10us, 4ms), 4);
  EXPECT_EQ(team.after(4, 10us, 40ms), 1);
  EXPECT_EQ(team.after(600, 1ms, 0ms), 2);
  EXPECT_EQ(team.after(2, 10us, 40ms), 1);
  EXPECT_EQ(team.after(600, 1ms, 0ms), 1);  // the next try comes later
  EXPECT_EQ(team.after(3000, 1ms, 0ms), 8);
}

TEST(Threads, TheChildOfAForkRunsTheSameRanges) {
  const int before = num_threads();
  set_num_threads(3);
  const auto ends = [] {
    std::atomic<int64_t> total = 0;
    parallel_for(9, 1, [&](int64_t /*begin*/, int64_t end) { total += end; });
    return static_cast<int>(total);
  };
  EXPECT_EQ(ends(), 3 + 6 + 9);
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);  // rather than hang
    _exit(ends());
  }
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), 3 + 6 + 9);
  set_num_threads(before);
}

}  // namespace
}  // namespace kiln::test
