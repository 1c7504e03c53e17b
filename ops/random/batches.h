#pragma once

#include "kiln/detail/kernel_tools.h"

#include <algorithm>
#include <array>

namespace kiln::detail {

/// The bits of consecutive counters. A CPU makes them in one loop, which runs a counter in each vector lane.
using BitsBatch = std::array<Philox::Bits, 64>;

void fill_batch(RandomState state, int64_t first_counter, BitsBatch& batch);

}  // namespace kiln::detail
