#pragma once

#include "kiln/kernel/call.h"

// What the compiler's passes ask of the calls around a convolution of few input channels.
namespace kiln::detail {

/// Its kernel. That also runs `conv2d_relu` and `conv2d_parameter_grads`, at no further cost.
inline constexpr const char* few_channels_kernel = "few_channels";

/// Whether a call of `sum` reduces images to one number for each channel.
bool sums_each_channel(const Call& sum);

}  // namespace kiln::detail
