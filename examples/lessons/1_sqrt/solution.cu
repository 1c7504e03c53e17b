// The solution of exercise 1.
#include "harness/steps.h"

namespace lesson {
namespace {

__device__ float gradient(float y, float dy) {
  const float half_dy = 0.5F * dy;
  return half_dy == 0 ? 0 : half_dy / y;
}

__global__ void sqrt_grad_float4(const float* y, const float* dy, float* dx, int64_t n) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread < n / 4) {
    const float4 a = reinterpret_cast<const float4*>(y)[thread];
    const float4 b = reinterpret_cast<const float4*>(dy)[thread];
    reinterpret_cast<float4*>(dx)[thread] =
        make_float4(gradient(a.x, b.x), gradient(a.y, b.y), gradient(a.z, b.z), gradient(a.w, b.w));
  }
  if (const int64_t i = n / 4 * 4 + thread; i < n) dx[i] = gradient(y[i], dy[i]);
}

void run(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_grad_float4, {blocks_for(n, 4 * 256), 256}, in<float>(call, 0), in<float>(call, 1),
         out<float>(call), n);
}

const Steps steps = {{.op = "sqrt_grad", .name = "solution", .accepts = aligned_to_16, .run = run}};

}  // namespace
}  // namespace lesson
