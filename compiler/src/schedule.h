#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace kiln::detail {

/// One piece of a step's work, as the schedule sees it. Buffers are numbered from 0.
struct Task {
  std::vector<int> reads, writes;
  double seconds = 0;        // an estimate
  bool is_in_order = false;  // it must run on lane 0
  bool is_remote = false;    // it mostly waits for other devices, so it must keep out of lane 0's way
  size_t held_bytes = 0;     // of planned memory, which nothing can reuse while the task may be running
};

/// For each task, the earlier ones that it must follow.
using Dependencies = std::vector<std::vector<int>>;

/// A task follows the last that wrote each of its buffers, and if it writes one, those that have read it since.
Dependencies find_dependencies(const std::vector<Task>& tasks);

/// Marks the chain of dependent tasks that takes longest.
std::vector<bool> find_critical_path(const Dependencies& dependencies, const std::vector<double>& seconds);

inline constexpr int max_lanes = 4;

/// A task on each lane, or -1.
using LaneTasks = std::array<int, max_lanes>;
inline constexpr LaneTasks no_tasks = {-1, -1, -1, -1};

/// Where one task runs. Each lane runs its tasks in the order of the list.
struct Slot {
  int lane = 0;
  std::vector<int> waits;      // earlier tasks on other lanes
  LaneTasks after = no_tasks;  // the last on each lane that is sure to have ended when this one starts
};

struct Schedule {
  std::vector<Slot> slots;  // one for each task
  int lanes = 1;
};

struct ScheduleLimits {
  int lanes = max_lanes;
  /// How much memory the tasks beside lane 0 may hold while they run ahead of their places in the list, or behind.
  size_t held_bytes = size_t{64} << 20;
};

/// Keeps the critical path on lane 0, and gives each other task the lane on which it can start first.
Schedule make_schedule(const std::vector<Task>& tasks, const ScheduleLimits& limits);

}  // namespace kiln::detail
