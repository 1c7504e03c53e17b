#pragma once

#include "kiln/detail/elementwise_loop.h"

namespace kiln::detail {

/// How many elements the CPU's loops pass to a functor at once. Five buffers of f64 stay inside the L1 cache.
inline constexpr int64_t elementwise_block = 512;

/// Runs a loop whose innermost dimension is too short to be worth a block each time, and tells whether it was one.
bool run_short_rows(const ElementwiseLoop& loop, BlockFunction apply);

}  // namespace kiln::detail
