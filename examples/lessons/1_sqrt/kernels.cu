// Lesson 1: y = sqrt(x), and its gradient. README.md explains each step.
#include <cuda_fp16.h>

#include "harness/steps.h"

namespace lesson {
namespace {

constexpr int threads = 256;

// Step 1. Share out the work as on a CPU: each thread takes a run of neighbouring elements.
constexpr int run_length = 32;

__global__ void sqrt_runs(const float* x, float* y, int64_t n) {
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * run_length;
  for (int64_t i = first; i < first + run_length && i < n; ++i) y[i] = sqrtf(x[i]);
}

void run_runs(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_runs, {blocks_for(n, threads * run_length), threads}, in<float>(call, 0), out<float>(call), n);
}

// Step 2. Neighbouring threads take neighbouring elements, and the whole grid strides on until none is left.
__global__ void sqrt_grid_stride(const float* x, float* y, int64_t n) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = thread; i < n; i += stride) y[i] = sqrtf(x[i]);
}

/// Enough blocks to keep every multiprocessor busy, but no more than there is work for.
unsigned grid_for(const Call& call, int64_t items) {
  return std::min<unsigned>(blocks_for(items, threads), 32 * multiprocessors(call));
}

void run_grid_stride(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_grid_stride, {grid_for(call, n), threads}, in<float>(call, 0), out<float>(call), n);
}

// Step 3. Each access moves 16 bytes. The last n % 4 elements go one by one.
__global__ void sqrt_float4(const float* x, float* y, int64_t n) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = thread; i < n / 4; i += stride) {
    const float4 v = reinterpret_cast<const float4*>(x)[i];
    reinterpret_cast<float4*>(y)[i] = make_float4(sqrtf(v.x), sqrtf(v.y), sqrtf(v.z), sqrtf(v.w));
  }
  if (const int64_t i = n / 4 * 4 + thread; i < n) y[i] = sqrtf(x[i]);
}

void run_float4(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_float4, {grid_for(call, n / 4), threads}, in<float>(call, 0), out<float>(call), n);
}

// Step 4. Store 16 bits an element, so that 16 bytes hold eight. The arithmetic stays in float.
__device__ __half sqrt_of(__half x) { return __float2half(sqrtf(__half2float(x))); }

__global__ void sqrt_half8(const __half* x, __half* y, int64_t n) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = thread; i < n / 8; i += stride) {
    uint4 bits = reinterpret_cast<const uint4*>(x)[i];
    __half halves[8];
    memcpy(static_cast<void*>(halves), &bits, 16);  // costs nothing: both live in the same registers
#pragma unroll
    for (__half& value : halves) value = sqrt_of(value);
    memcpy(&bits, halves, 16);
    reinterpret_cast<uint4*>(y)[i] = bits;
  }
  if (const int64_t i = n / 8 * 8 + thread; i < n) y[i] = sqrt_of(x[i]);
}

void run_half8(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_half8, {grid_for(call, n / 8), threads}, in<__half>(call, 0), out<__half>(call), n);
}

// Step 5. The gradient: dx = 0.5 dy / y. Where dy is 0 it is 0, even at y = 0, where the quotient is NaN.
__global__ void sqrt_grad_guarded(const float* y, const float* dy, float* dx, int64_t n) {
  const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = thread; i < n; i += stride) {
    const float half_dy = 0.5F * dy[i];
    const float quotient = half_dy / y[i];
    dx[i] = half_dy == 0 ? 0 : quotient;
  }
}

void run_guarded(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, sqrt_grad_guarded, {grid_for(call, n), threads}, in<float>(call, 0), in<float>(call, 1),
         out<float>(call), n);
}

const Steps steps = {
    {.op = "sqrt", .name = "1 a run for each thread", .run = run_runs},
    {.op = "sqrt", .name = "2 grid-stride loop", .run = run_grid_stride},
    {.op = "sqrt", .name = "3 16-byte accesses", .accepts = aligned_to_16, .run = run_float4},
    {.op = "sqrt", .name = "4 eight halves", .dtype = DType::f16, .accepts = aligned_to_16, .run = run_half8},
    {.op = "sqrt_grad", .name = "5 guard at zero", .run = run_guarded},
};

}  // namespace
}  // namespace lesson
