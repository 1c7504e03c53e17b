// Exercise 11: the backward pass of RMS norm. Check it with `./dev lesson 11 --exercise`.
#include "11_layer_norm/rows.h"

namespace lesson {
namespace {

// The forward pass is y = x * rstd * weight, where rstd = 1 / sqrt(mean(x * x) + eps) along the row. Only dx is wanted.
// A warp takes a row, of at most 32 * per_lane elements.
__global__ void rms_norm_grad(Norm norm) {
  const int row = warp_number();
  if (row >= norm.rows) return;
  // Your code goes here: read each element of x and of dy once.
}

void run(const Call& call) { launch(call, rms_norm_grad, in_warps(norm_of(call).rows), norm_of(call)); }

const Steps steps = {{.op = "rms_norm_grad", .name = "your kernel", .accepts = fits_a_warp<false>, .run = run}};

}  // namespace
}  // namespace lesson
