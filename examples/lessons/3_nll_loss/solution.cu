// The solution of exercise 3.
#include "3_nll_loss/batch.h"

namespace lesson {
namespace {

constexpr int threads = 256;

__device__ float2 plus(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }

__device__ float2 warp_sum(float2 sums) {
  for (int half = 16; half > 0; half /= 2) {
    sums.x += __shfl_down_sync(0xffffffff, sums.x, half);
    sums.y += __shfl_down_sync(0xffffffff, sums.y, half);
  }
  return sums;
}

// Both sums travel together, so that they share one barrier.
__device__ float2 block_sum(float2 sums) {
  __shared__ float2 of_warp[threads / 32];
  sums = warp_sum(sums);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x >= 32) return sums;
  float2 own = make_float2(0, 0);
  if (threadIdx.x < threads / 32) own = of_warp[threadIdx.x];
  return warp_sum(own);
}

__global__ void sum_and_count(Batch batch, float2* partials) {
  float2 sums = make_float2(0, 0);
  for (int row = blockIdx.x * threads + threadIdx.x; row < batch.rows; row += gridDim.x * threads) {
    const int64_t target = batch.targets[row];
    if (batch.counts(target)) sums = plus(sums, make_float2(-batch.log_probs[row * batch.classes + target], 1));
  }
  sums = block_sum(sums);
  if (threadIdx.x == 0) partials[blockIdx.x] = sums;
}

__global__ void divide(const float2* partials, unsigned count, float* mean, float* divisor) {
  float2 sums = make_float2(0, 0);
  for (unsigned i = threadIdx.x; i < count; i += threads) sums = plus(sums, partials[i]);
  sums = block_sum(sums);
  if (threadIdx.x == 0) {
    *mean = sums.y == 0 ? 0 : sums.x / sums.y;
    *divisor = sums.y;
  }
}

unsigned blocks(const Call& call) { return 8 * multiprocessors(call); }

void run(const Call& call) {
  auto* partials = call.scratch<float2>();
  launch(call, sum_and_count, {blocks(call), threads}, batch_of(call), partials);
  launch(call, divide, {1, threads}, partials, blocks(call), out<float>(call, 0), out<float>(call, 1));
}

const Steps steps = {{.op = "nll_loss",
                      .name = "solution",
                      .accepts = [](const Call& call) { return is_batch_with(call, kiln::Reduction::mean); },
                      .scratch = [](const Call& call) { return blocks(call) * sizeof(float2); },
                      .run = run}};

}  // namespace
}  // namespace lesson
