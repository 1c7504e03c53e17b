// The solution of exercise 11.
#include "11_layer_norm/rows.h"

namespace lesson {
namespace {

// The forward pass is y = x * rstd * weight, where rstd = 1 / sqrt(mean(x * x) + eps) along the row. Only dx is wanted.
// A warp takes a row, of at most 32 * per_lane elements.
__global__ void rms_norm_grad(Norm norm) {
  const int row = warp_number();
  if (row >= norm.rows) return;
  // Nothing is subtracted, so the two sums can share a pass and lose no digits.
  float x[per_lane], g[per_lane], squares = 0, dot = 0;
#pragma unroll
  for (int j = 0; j < per_lane; ++j) {
    const int i = 32 * j + threadIdx.x;
    x[j] = i < norm.n ? norm.x[row * norm.n + i] : 0;
    g[j] = i < norm.n ? norm.dy[row * norm.n + i] * norm.weight[i] : 0;
    squares += x[j] * x[j];
    dot += g[j] * x[j];
  }
  const float rstd = rsqrtf(warp_sum(squares) / norm.n + norm.eps), slope = warp_sum(dot) / norm.n * rstd;
#pragma unroll
  for (int j = 0; j < per_lane; ++j) {
    const int i = 32 * j + threadIdx.x;
    if (i < norm.n) norm.dx[row * norm.n + i] = rstd * (g[j] - x[j] * rstd * slope);
  }
}

void run(const Call& call) { launch(call, rms_norm_grad, in_warps(norm_of(call).rows), norm_of(call)); }

const Steps steps = {{.op = "rms_norm_grad", .name = "solution", .accepts = fits_a_warp<false>, .run = run}};

}  // namespace
}  // namespace lesson
