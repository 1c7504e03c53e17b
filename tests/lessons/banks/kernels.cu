// Kernels whose bank conflicts nvcc cannot change, for compare_with_nsight.py. They run on the calls of lesson 1.
#include "harness/steps.h"

namespace lesson {
namespace {

constexpr int threads = 256;

/// Each element passes through a slot of shared memory, `stride` words from its neighbour's, to the next thread.
__global__ void through_shared(const float* x, float* y, int64_t n, int stride) {
  __shared__ float slots[threads * 33];
  const int64_t i = blockIdx.x * threads + threadIdx.x;
  if (i < n) slots[threadIdx.x * stride] = x[i];
  __syncthreads();
  if ((i ^ 1) < n) y[i ^ 1] = sqrtf(slots[(threadIdx.x ^ 1) * stride]);
}

template <int stride>
void run(const Call& call) {
  const int64_t n = call.output().numel();
  launch(call, through_shared, {blocks_for(n, threads), threads}, in<float>(call, 0), out<float>(call), n, stride);
}

const Steps steps = {
    {.op = "sqrt", .name = "32 words in a bank", .run = run<32>},
    {.op = "sqrt", .name = "4 words in a bank", .run = run<4>},
    {.op = "sqrt", .name = "padded", .run = run<33>},
};

}  // namespace
}  // namespace lesson
