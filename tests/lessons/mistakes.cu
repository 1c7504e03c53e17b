// Wrong attempts at lesson 1. Each must fail with its own message.
#include "harness/steps.h"

namespace lesson {
namespace {

constexpr int threads = 64;

__global__ void no_barrier(const float* x, float* y, int64_t n) {
  __shared__ float tile[threads];
  const int64_t i = blockIdx.x * threads + threadIdx.x;
  tile[threadIdx.x] = i < n ? x[i] : 0;
  if ((i ^ 1) < n) y[i ^ 1] = sqrtf(tile[threadIdx.x ^ 1]);
}

__global__ void overrun(const float* x, float* y, int64_t n) {
  const int64_t i = blockIdx.x * threads + threadIdx.x;
  if (i <= n) y[i] = sqrtf(x[i]);
}

template <void (*kernel)(const float*, float*, int64_t)>
void run_sqrt(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, kernel, {blocks_for(n, threads), threads}, in<float>(call, 0), out<float>(call), n);
}

__global__ void gradient(const float* y, const float* dy, float* dx, int64_t n, bool guarded) {
  const int64_t i = blockIdx.x * threads + threadIdx.x;
  if (i < n) dx[i] = guarded && dy[i] == 0 ? 0 : 0.5F * dy[i] / y[i];
}

template <bool guarded>
void run_gradient(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, gradient, {blocks_for(n, threads), threads}, in<float>(call, 0), in<float>(call, 1), out<float>(call), n,
         guarded);
}

const Steps steps = {
    {.op = "sqrt", .name = "no barrier", .run = run_sqrt<no_barrier>},
    {.op = "sqrt", .name = "overrun", .run = run_sqrt<overrun>},
    {.op = "sqrt_grad", .name = "unguarded", .run = run_gradient<false>},
    {.op = "sqrt_grad", .name = "narrow", .run = run_gradient<true>},
};

}  // namespace
}  // namespace lesson
