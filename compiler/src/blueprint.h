#pragma once

#include <optional>
#include <vector>

#include "arena.h"
#include "program.h"
#include "schedule.h"

namespace kiln::detail {

/// When and where a program's calls run, and where its temporaries lie. Making one touches no device.
struct Blueprint {
  /// The copies in, then one for each call, then the copies out.
  std::vector<Task> tasks;
  Schedule schedule;
  std::vector<Placement> placements;  // one for each device
};

/// The GPU that holds every tensor of every call, if there is one.
std::optional<Device> find_only_gpu(const Program& program);

/// The program's temporaries must have no memory yet.
Blueprint make_blueprint(const Program& program, const ScheduleLimits& limits);

}  // namespace kiln::detail
