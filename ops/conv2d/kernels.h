#pragma once

#include "conv2d/geometry.h"

// Each kernel's folder has one function that says what the kernel can do: its name, the calls that it accepts, its
// scratch and how to run it. table.cpp says when it should.
namespace kiln::detail::conv {

Kernel cpu_conv();           ///< Any convolution on the CPU.
Kernel direct_conv();        ///< Few channels, without the matrix units.
Kernel few_channels_conv();  ///< A network's first layer.
Kernel depthwise_conv();     ///< One filter for each channel.
Kernel pointwise_conv();     ///< 1 by 1 filters, as one matrix product.
Kernel mma_conv();           ///< 3 by 3 filters on the tensor cores.
Kernel window_conv();        ///< Any filter on the tensor cores, for narrow layers.
Kernel cudnn_conv();         ///< NVIDIA's library.
Kernel matmul_conv();        ///< Anything, as matrix products of copied patches.
Kernel plain_conv_on_cpu();  ///< The definition, for the ops of with_relu/.
Kernel plain_conv_on_cuda();

}  // namespace kiln::detail::conv
