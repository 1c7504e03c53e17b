// The solution of exercise 5.
#include "harness/steps.h"

namespace lesson {
namespace {

constexpr int tile = 32;

__global__ void linear_tiles(const float* x, const float* weight, float* y, int m, int n, int k) {
  __shared__ float x_tile[tile][tile];
  __shared__ float weight_tile[tile][tile + 1];  // the lanes read a column, which this spreads over all 32 banks
  const int lane = threadIdx.x, warp = threadIdx.y;
  const int top = blockIdx.y * tile, left = blockIdx.x * tile;
  float sum = 0;
  for (int first = 0; first < k; first += tile) {
    // Both matrices lie along k, so the lanes do too while they copy.
    const int term = first + lane;
    x_tile[warp][lane] = top + warp < m && term < k ? x[(top + warp) * k + term] : 0;
    weight_tile[warp][lane] = left + warp < n && term < k ? weight[(left + warp) * k + term] : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < tile; ++i) sum += x_tile[warp][i] * weight_tile[lane][i];
    __syncthreads();
  }
  if (top + warp < m && left + lane < n) y[(top + warp) * n + left + lane] = sum;
}

bool accepts(const Call& call) {
  const kiln::Tensor &x = call.input(0), &weight = call.input(1);
  return x.rank() == 2 && !call.has_input(2) && std::max({x.size(0), x.size(1), weight.size(0)}) <= 1 << 15;
}

void run(const Call& call) {
  const int m = call.input(0).size(0), k = call.input(0).size(1), n = call.input(1).size(0);
  launch(call, linear_tiles, {dim3(blocks_for(n, tile), blocks_for(m, tile)), dim3(tile, tile)}, in<float>(call, 0),
         in<float>(call, 1), out<float>(call), m, n, k);
}

const Steps steps = {{.op = "linear", .name = "solution", .accepts = accepts, .run = run}};

}  // namespace
}  // namespace lesson
