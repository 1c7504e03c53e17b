#include "cpu_quota.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace kiln::detail {
namespace {

bool lists_cpu(const std::string& names) { return (',' + names + ',').find(",cpu,") != std::string::npos; }

/// From lines such as "4:cpu,cpuacct:/a/b" in version 1, and "0::/a/b" in version 2.
std::optional<std::string> own_group(const std::string& root, bool is_v2) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, names, group;
       std::getline(file, id, ':') && std::getline(file, names, ':') && std::getline(file, group);) {
    if (is_v2 ? names.empty() : lists_cpu(names)) return group;
  }
  return {};
}

/// No quota is written as "max" in version 2, and as -1 in version 1.
std::optional<double> quota_in(const std::string& folder, bool is_v2) {
  double time = 0, period = 0;
  if (is_v2) {
    std::ifstream(folder + "/cpu.max") >> time >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> time;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? std::optional(time / period) : std::nullopt;
}

/// Where `group` lies in a mount that shows the tree from `top` down, as a container's does: "" or "/a/b".
std::string below(const std::string& top, const std::string& group) {
  if (top == "/") return group == "/" ? "" : group;
  return group.starts_with(top + '/') ? group.substr(top.size()) : "";
}

}  // namespace

std::optional<double> cpu_quota(const std::string& root) {
  std::optional<double> least;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  // As in "37 36 0:33 / /sys/fs/cgroup/cpu rw,relatime shared:9 - cgroup cgroup rw,cpu".
  for (std::string line; std::getline(mounts, line);) {
    const size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) continue;
    std::string skipped, top, mount, type, options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> top >> mount;
    std::istringstream(line.substr(dash)) >> skipped >> type >> skipped >> options;
    const bool is_v2 = type == "cgroup2";
    const std::optional<std::string> group = is_v2 || lists_cpu(options) ? own_group(root, is_v2) : std::nullopt;
    if (!group) continue;
    mount.insert(0, root);
    for (std::string path = below(top, *group);; path.resize(path.rfind('/'))) {
      if (const auto quota = quota_in(mount + path, is_v2)) least = std::min(*quota, least.value_or(*quota));
      if (!path.starts_with('/')) break;
    }
  }
  return least;
}

int default_thread_count(const char* setting, int cores, std::optional<double> quota) {
  const long asked = setting != nullptr ? std::strtol(setting, nullptr, 10) : 0;
  if (asked > 0) return static_cast<int>(std::min<long>(asked, INT_MAX));
  // Rounded down: threads that wait by spinning use a quota up, and then all of them are stopped.
  return std::max(1, quota && *quota < cores ? static_cast<int>(*quota) : cores);
}

}  // namespace kiln::detail
