// The solution of exercise 6.
#include "harness/steps.h"
#include "kiln/kernel/conv2d_attrs.h"

namespace lesson {
namespace {

constexpr int lanes = 32, warps = 4, strip = 8, tile_rows = warps * strip;

__global__ void depthwise(const float* x, const float* weight, float* y, int channels, int height, int width) {
  __shared__ float tile[tile_rows + 2][lanes + 2];
  const int top = blockIdx.y * tile_rows, left = blockIdx.x * lanes, plane = blockIdx.z * height * width;
  const int lane = threadIdx.x, strip_top = threadIdx.y * strip;
  for (int i = threadIdx.y * lanes + lane; i < (tile_rows + 2) * (lanes + 2); i += warps * lanes) {
    const int row = top + i / (lanes + 2) - 1, column = left + i % (lanes + 2) - 1;
    const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
    tile[i / (lanes + 2)][i % (lanes + 2)] = is_inside ? x[plane + row * width + column] : 0;
  }
  __syncthreads();

  const float* weights = weight + blockIdx.z % channels * 9;
  float sums[strip] = {};
#pragma unroll
  for (int across = 0; across < 3; ++across) {
    float column[strip + 2];
#pragma unroll
    for (int i = 0; i < strip + 2; ++i) column[i] = tile[strip_top + i][lane + across];
#pragma unroll
    for (int down = 0; down < 3; ++down) {
      const float w = weights[down * 3 + across];
#pragma unroll
      for (int i = 0; i < strip; ++i) sums[i] += column[i + down] * w;
    }
  }
#pragma unroll
  for (int i = 0; i < strip; ++i) {
    const int row = top + strip_top + i;
    if (row < height && left + lane < width) y[plane + row * width + left + lane] = sums[i];
  }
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

const Steps steps = {{.op = "conv2d", .name = "solution", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
