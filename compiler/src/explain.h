#pragma once

#include <optional>
#include <string>
#include <vector>

#include "executor.h"
#include "kiln/compile.h"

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

/// Two times, in seconds, that a program's calls cannot beat on their devices.
struct Floor {
  Cost total;
  double uncached_bytes = 0;  // the part of the total that cannot stay in the cache
  double moving = 0;          // for those bytes
  double computing = 0;       // for the operations, on a GPU's matrix units where their dtype allows
};

Floor floor_of(const Program& program);

/// The text of `Compiled::explain`.
std::string describe(const Program& program, const Blueprint& blueprint, const CompileStats& stats,
                     const std::optional<Measurement>& times);

}  // namespace kiln::detail
