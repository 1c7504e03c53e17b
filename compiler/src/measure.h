#pragma once

#include <vector>

#include "executor.h"

namespace kiln::detail {

/// In seconds.
struct Measurement {
  std::vector<double> calls;
  double step = 0;              // without the copies in and out
  double step_on_one_lane = 0;  // these two only for a graph
  double launch_on_host = 0;
};

/// Runs the calls again on the arguments that the plan holds, and then puts back all that they wrote outside the arena.
/// The arena must have no loans, and the boundary no copies.
Measurement measure(Program& program, const Blueprint& blueprint, const Boundary& boundary, Executor& executor);

}  // namespace kiln::detail
