#pragma once

#include <array>
#include <optional>

#include "kiln/detail/runtime_compile.h"
#include "recurrent/operands.h"

namespace kiln::recurrent {

inline constexpr int most_cluster_blocks = 16;

/// What a plan needs to know of a GPU.
struct Card {
  size_t shared_bytes;
  bool has_matrix_units;
  /// By their size, how many clusters run at once if each block takes a multiprocessor. 0 for a size that it lacks.
  std::array<int, most_cluster_blocks + 1> clusters;
};

/// How a kernel shares out its work. steps.cuh and product.cuh explain the terms.
struct Plan {
  bool uses_matrix_units;
  int blocks, rows;       // of a cluster
  int units, threads;     // of a block
  int first_cell_thread;  // 0, unless the cells have warps of their own
  int groups, splits;     // of the warps that multiply
  int tiles, chunks;      // of such a warp
  int held_chunks;        // those that are in registers
  size_t shared_bytes;
  double start_time, step_time;  // estimates for the whole batch, in nanoseconds

  double time_of(int64_t steps) const { return start_time + static_cast<double>(steps) * step_time; }
};

/// The plan with the least estimate, which is the same for any number of steps. None if the weights do not fit.
std::optional<Plan> best_plan(const Problem& problem, const Card& card, bool allows_tf32);

/// An estimate in nanoseconds for the compiled steps in other ops, forward and back.
double time_in_other_ops(const Problem& problem, const Card& card, bool allows_tf32);

/// It defines the kernel "recurrent_steps", which takes `Arguments`.
detail::rtc::Source source_of(const Problem& problem, const Plan& plan);

}  // namespace kiln::recurrent
