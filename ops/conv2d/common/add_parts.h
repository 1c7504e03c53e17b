#pragma once

#include <cstdint>

#include "kiln/detail/epilogue.h"

// A weight's gradient is a sum over all pixels. A first launch cuts that into parts, each of which fills one copy of
// the weight, in the compute type, in the call's scratch. A second adds the copies in a fixed order.
namespace kiln::detail::conv {

/// How the sums of one part lie.
enum class PartOrder : uint8_t {
  as_output,         ///< As the call's output, which is contiguous.
  by_tap,            ///< [input channel][row][column][filter].
  by_tap_then_bias,  ///< The same, and then the bias's gradient, for output 1 if the call has it.
};

/// Queues the second launch, which writes the call's outputs. The weight's offsets must fit 31 bits.
void add_parts(const Call& call, int count, PartOrder order);

/// The scratch for so many parts in f32 that end with the bias's gradient.
size_t bytes_with_bias(const Call& call, int count);
/// Both launches for such parts, with an epilogue in the second.
EpiloguePlan plan_adding_parts(const Call& call, std::string name, int count,
                               const std::function<void(const Call&, const Epilogue&)>& fill_parts);

}  // namespace kiln::detail::conv
