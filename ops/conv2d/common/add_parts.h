#pragma once

#include <cstdint>

#include "kiln/kernel/call.h"

// A weight's gradient is a sum over all pixels. A first launch cuts that into parts, each of which fills one copy of
// the weight, in the compute type, in the call's scratch. A second adds the copies in a fixed order.
namespace kiln::detail::conv {

/// How the sums of one part lie.
enum class PartOrder : uint8_t {
  as_output,         ///< As the call's output, which is contiguous.
  by_tap,            ///< [input channel][row][column][filter].
  by_tap_then_bias,  ///< The same, and then the bias's gradient, for output 1 if the call has it.
};

/// Queues the second launch, which writes the call's outputs.
void add_parts(const Call& call, int parts, PartOrder order);

}  // namespace kiln::detail::conv
