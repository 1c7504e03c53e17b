#pragma once

#include "conv2d/pass.h"

namespace kiln::detail {

/// The CPU's kernel of a pass, which also takes the relu of y, or clears dx where input 2 is not positive.
Kernel gated_cpu_conv_kernel(ConvPass pass);

}  // namespace kiln::detail
