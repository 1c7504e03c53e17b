#pragma once

#include "matmul/gpu/arguments.h"

// What convolve.cuh is given. NVRTC reads this too.
namespace kiln::detail::conv::pipelined {

/// Along one side of the images that are read, the windows start at the places of `walk`. Tap t lies
/// `first_tap + t * tap_step` pixels further on.
struct Side {
  PixelWalk walk;
  int first_tap, tap_step;
};

struct Arguments {
  product::PipelinedArguments product;
  Side down, across;
  int filter_width, taps;
  int channels;  // of those images
};

}  // namespace kiln::detail::conv::pipelined
