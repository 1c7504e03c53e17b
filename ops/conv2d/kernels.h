#pragma once

#include "conv2d/geometry.h"
#include "kiln/detail/epilogue.h"

// Each kernel's folder has one function that says what the kernel can do: its name, the calls that it accepts, its
// scratch and how to run it. table.cpp says when it should.
namespace kiln::detail::conv {

Kernel cpu_conv();              ///< Any convolution on the CPU.
Kernel cpu_depthwise_conv();    ///< One filter for each channel, on the CPU.
Kernel direct_conv();           ///< Few channels, without the matrix units.
Kernel few_channels_conv();     ///< A network's first layer.
Kernel depthwise_conv();        ///< One filter for each channel.
Kernel depthwise_tiles_conv();  ///< The same in any layout, and for large filters.
Kernel pointwise_conv();        ///< 1 by 1 filters, as one matrix product.
Kernel mma_conv();              ///< 3 by 3 filters on the tensor cores.
Kernel window_conv();           ///< Any filter on the tensor cores, for narrow layers.
Kernel cudnn_conv();            ///< NVIDIA's library.
Kernel matmul_conv();           ///< Anything, as matrix products of copied patches.

// Some can also do elementwise work on their output, and sum the bias's gradient beside the weight's. These say how.
std::optional<EpiloguePlan> plan_cpu_epilogue(const Call& call);
std::optional<EpiloguePlan> plan_few_channels_epilogue(const Call& call);
std::optional<EpiloguePlan> plan_mma_epilogue(const Call& call);
std::optional<EpiloguePlan> plan_window_epilogue(const Call& call);
/// Wide layers in 16 bits on compute capability 9.0. This one has no kernel outside a compiled step, and is the only
/// one that takes a forward call's moments.
std::optional<EpiloguePlan> plan_pipelined_epilogue(const Call& call, const Savings& savings);

}  // namespace kiln::detail::conv
