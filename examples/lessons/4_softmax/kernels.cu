// Lesson 4: softmax and cross-entropy, with a block for each row of n logits. README.md explains each step.
#include <cfloat>

#include "4_softmax/rows.h"

namespace lesson {
namespace {

constexpr int threads = 256;

// Lesson 3's reduction, for any operation. Here every thread gets the result: with xor, each pair of lanes swaps.
template <class Combine>
__device__ float block_reduce(float value, Combine combine) {
  __shared__ float of_warp[32];
  for (int mask = 16; mask > 0; mask /= 2) value = combine(value, __shfl_xor_sync(0xffffffff, value, mask));
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // all have read before a later call writes
  return value;
}

__device__ float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
}

__device__ float block_max(float value) {
  return block_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

// Step 1. The formula as it is written: exp(x) / sum(exp(x)).
__global__ void softmax_naive(const float* logits, float* probabilities, int n) {
  const float* x = logits + blockIdx.x * n;
  float* y = probabilities + blockIdx.x * n;
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += threads) sum += expf(x[i]);
  const float scale = 1 / block_sum(sum);
  for (int i = threadIdx.x; i < n; i += threads) y[i] = expf(x[i]) * scale;
}

// Step 2. Subtract the row's maximum first, so that no exp is above 1.
__global__ void softmax_stable(const float* logits, float* probabilities, int n) {
  const float* x = logits + blockIdx.x * n;
  float* y = probabilities + blockIdx.x * n;
  float top = -FLT_MAX;
  for (int i = threadIdx.x; i < n; i += threads) top = fmaxf(top, x[i]);
  top = block_max(top);
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += threads) sum += expf(x[i] - top);
  const float scale = 1 / block_sum(sum);
  for (int i = threadIdx.x; i < n; i += threads) y[i] = expf(x[i] - top) * scale;
}

// Step 3. Find the maximum and the sum in one pass: when the maximum grows, rescale the sum so far.
struct Normaliser {
  float top;  // the maximum
  float sum;  // of exp(x - top)
};

__device__ Normaliser normaliser_of(const float* x, int n) {
  float top = -FLT_MAX, sum = 0;  // not -infinity: a masked logit is that, and their difference is NaN
#pragma unroll 4
  for (int i = threadIdx.x; i < n; i += threads) {
    const float logit = x[i], grown = fmaxf(top, logit);
    sum = sum * expf(top - grown) + expf(logit - grown);
    top = grown;
  }
  const float row_top = block_max(top);
  return {row_top, block_sum(sum * expf(top - row_top))};
}

__global__ void softmax_online(const float* logits, float* probabilities, int n) {
  const float* x = logits + blockIdx.x * n;
  float* y = probabilities + blockIdx.x * n;
  const Normaliser row = normaliser_of(x, n);
  const float scale = 1 / row.sum;
  for (int i = threadIdx.x; i < n; i += threads) y[i] = expf(x[i] - row.top) * scale;
}

template <void (*kernel)(const float*, float*, int)>
void run_softmax(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  launch(call, kernel, {rows_of(x), threads}, in<float>(call, 0), out<float>(call), classes_of(x));
}

// Step 4. Read the row once, into registers. The loops must be unrolled, since a register has no index.
constexpr int per_thread = 32, most_threads = 512;

__global__ void __launch_bounds__(most_threads) softmax_held(const float* logits, float* probabilities, int n) {
  const float* x = logits + blockIdx.x * n;
  float* y = probabilities + blockIdx.x * n;
  float held[per_thread], top = -FLT_MAX, sum = 0;
#pragma unroll
  for (int j = 0; j < per_thread; ++j) {
    const int i = j * blockDim.x + threadIdx.x;
    held[j] = i < n ? x[i] : -INFINITY;
    top = fmaxf(top, held[j]);
  }
  top = block_max(top);
#pragma unroll
  for (float& value : held) {
    value = expf(value - top);
    sum += value;
  }
  const float scale = 1 / block_sum(sum);
#pragma unroll
  for (int j = 0; j < per_thread; ++j) {
    const int i = j * blockDim.x + threadIdx.x;
    if (i < n) y[i] = held[j] * scale;
  }
}

void run_held(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  const unsigned warps = blocks_for(classes_of(x), 32 * per_thread);
  launch(call, softmax_held, {rows_of(x), 32 * warps}, in<float>(call, 0), out<float>(call), classes_of(x));
}

// The outputs of cross_entropy. The last two are for its gradient.
struct Results {
  float* losses;
  float* totals;  // a mean's divisor and the summed class weights: here 1 and 0
  float* saved;   // each row's maximum and the log of its sum; zeros if it is ignored

  __device__ void save(int row, bool counts, Normaliser normaliser) const {
    saved[2 * row] = counts ? normaliser.top : 0;
    saved[2 * row + 1] = counts ? logf(normaliser.sum) : 0;
    if (row > 0) return;
    totals[0] = 1;
    totals[1] = 0;
  }
};

Results results_of(const Call& call) { return {out<float>(call, 0), out<float>(call, 1), out<float>(call, 2)}; }

// Step 5. Cross-entropy as it is defined: write every log-probability, then pick the target's, as in lesson 3.
__global__ void write_log_probs(const float* logits, Targets targets, float* log_probs, Results results) {
  const int row = blockIdx.x, n = targets.classes;
  const Normaliser by = normaliser_of(logits + row * n, n);
  const float log_sum = logf(by.sum);
  for (int i = threadIdx.x; i < n; i += threads) log_probs[row * n + i] = (logits[row * n + i] - by.top) - log_sum;
  if (threadIdx.x == 0) results.save(row, targets.of(row) >= 0, by);
}

__global__ void pick_losses(const float* log_probs, Targets targets, float* losses, unsigned rows) {
  const unsigned row = blockIdx.x * threads + threadIdx.x;
  if (row >= rows) return;
  const int target = targets.of(row);
  losses[row] = target < 0 ? 0 : -log_probs[row * targets.classes + target];
}

size_t log_probs_bytes(const Call& call) { return call.input(0).nbytes(); }

void run_unfused(const Call& call) {
  const unsigned rows = rows_of(call.input(0));
  const Targets targets = targets_of(call, call.input(0));
  auto* log_probs = call.scratch<float>();
  launch(call, write_log_probs, {rows, threads}, in<float>(call, 0), targets, log_probs, results_of(call));
  launch(call, pick_losses, {blocks_for(rows, threads), threads}, log_probs, targets, out<float>(call), rows);
}

// Step 6. Fuse the two: work out only the one log-probability that is wanted.
__global__ void cross_entropy_fused(const float* logits, Targets targets, Results results) {
  const int row = blockIdx.x, n = targets.classes;
  const Normaliser by = normaliser_of(logits + row * n, n);
  if (threadIdx.x > 0) return;
  const int target = targets.of(row);
  results.losses[row] = target < 0 ? 0 : logf(by.sum) - (logits[row * n + target] - by.top);
  results.save(row, target >= 0, by);
}

void run_fused(const Call& call) {
  const kiln::Tensor& x = call.input(0);
  launch(call, cross_entropy_fused, {rows_of(x), threads}, in<float>(call, 0), targets_of(call, x), results_of(call));
}

bool along_rows(const Call& call) { return is_matrix(call.input(0)) && call.attrs<kiln::SoftmaxAttrs>().dim == 1; }
bool fits(const Call& call) { return along_rows(call) && classes_of(call.input(0)) <= per_thread * most_threads; }
bool is_plain(const Call& call) { return is_matrix(call.input(0)) && is_plain_cross_entropy(call); }

const Steps steps = {
    {.op = "softmax", .name = "1 as it is written", .accepts = along_rows, .run = run_softmax<softmax_naive>},
    {.op = "softmax", .name = "2 maximum subtracted", .accepts = along_rows, .run = run_softmax<softmax_stable>},
    {.op = "softmax", .name = "3 one pass for both", .accepts = along_rows, .run = run_softmax<softmax_online>},
    {.op = "softmax", .name = "4 row in registers", .accepts = fits, .run = run_held},
    {.op = "cross_entropy",
     .name = "5 two kernels",
     .accepts = is_plain,
     .scratch = log_probs_bytes,
     .run = run_unfused},
    {.op = "cross_entropy", .name = "6 fused", .accepts = is_plain, .run = run_fused},
};

}  // namespace
}  // namespace lesson
