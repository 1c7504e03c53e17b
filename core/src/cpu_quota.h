#pragma once

#include <optional>
#include <string>

namespace kiln::detail {

/// How many cores' time the process's control groups allow it, in version 1 or 2: the least of its own group's quota
/// and those of the groups above. Nothing if there is none, or it cannot be read. Paths are taken under `root`.
std::optional<double> cpu_quota(const std::string& root = "");

/// The first number of `setting`, which is OMP_NUM_THREADS, if that is positive. Otherwise the whole cores that
/// both the affinity and the quota allow, and at least one.
int default_thread_count(const char* setting, int cores, std::optional<double> quota);

}  // namespace kiln::detail
