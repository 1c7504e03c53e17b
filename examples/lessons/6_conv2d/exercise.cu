// Exercise 6: a depthwise convolution. Check it with `./dev lesson 6 --exercise`.
#include "harness/steps.h"
#include "kiln/kernel/conv2d_attrs.h"

namespace lesson {
namespace {

constexpr int lanes = 32, warps = 4, strip = 8, tile_rows = warps * strip;

// x and y are [images, channels, height, width], and the weight is [channels, 3, 3]: each channel has one filter, which
// sees that channel alone, with padding 1. A block of 32 by 4 threads makes 32 by 32 outputs. blockIdx.x counts tiles
// across, blockIdx.y tiles down, and blockIdx.z is image * channels + channel.
__global__ void depthwise(const float* x, const float* weight, float* y, int channels, int height, int width) {
  // Your code goes here: copy the tile and its halo to shared memory, then sum a strip of 8 outputs in registers.
}

bool accepts(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  const kiln::Conv2dOptions options = kiln::conv2d_options(call);
  return options.groups == x.size(1) && call.input(1).shape() == kiln::Shape{x.size(1), 1, 3, 3} &&
         options.stride == 1 && options.dilation == 1 && options.padding.size() == 1 && !call.has_input(2) &&
         std::max(x.size(0) * x.size(1), x.size(2)) < 1 << 16 && x.numel() < 1 << 30;
}

void run(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  const int images = x.size(0), channels = x.size(1), height = x.size(2), width = x.size(3);
  const dim3 blocks(blocks_for(width, lanes), blocks_for(height, tile_rows), images * channels);
  launch(call, depthwise, {blocks, dim3(lanes, warps)}, in<float>(call, 0), in<float>(call, 1), out<float>(call),
         channels, height, width);
}

const Steps steps = {{.op = "conv2d", .name = "your kernel", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
