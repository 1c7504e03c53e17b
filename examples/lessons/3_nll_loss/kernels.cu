// Lesson 3: the sum of every row's loss. README.md explains each step.
// The op has a second output, what the loss was divided by. For a sum that is 1.
#include "3_nll_loss/batch.h"

namespace lesson {
namespace {

constexpr int threads = 256, warps = threads / 32;

// Step 1. Every thread adds its loss to the total, with an atomic.
__global__ void sum_by_atomics(Batch batch, float* total, float* divisor) {
  const int row = blockIdx.x * threads + threadIdx.x;
  if (row < batch.rows) atomicAdd(total, batch.loss(row));
  if (row == 0) *divisor = 1;
}

// Step 2. A block adds up its losses in shared memory, half onto half, and makes one atomic.
__global__ void sum_by_tree(Batch batch, float* total, float* divisor) {
  __shared__ float sums[threads];
  const int thread = threadIdx.x, row = blockIdx.x * threads + thread;
  sums[thread] = batch.loss(row);
  for (int half = threads / 2; half > 0; half /= 2) {
    __syncthreads();  // outside the `if`: every thread must reach it
    if (thread < half) sums[thread] += sums[thread + half];
  }
  if (thread == 0) atomicAdd(total, sums[0]);
  if (row == 0) *divisor = 1;
}

// Step 3. The lanes of a warp read each other's registers. Only one number for each warp goes through shared memory.
__device__ float warp_sum(float value) {
  for (int half = 16; half > 0; half /= 2) value += __shfl_down_sync(0xffffffff, value, half);
  return value;  // lane 0 has the sum
}

__device__ float block_sum(float value) {
  __shared__ float of_warp[warps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  value = warp_sum(value);
  if (lane == 0) of_warp[warp] = value;
  __syncthreads();
  if (warp == 0) value = warp_sum(lane < warps ? of_warp[lane] : 0);
  return value;  // thread 0 has the sum
}

__global__ void sum_by_shuffles(Batch batch, float* total, float* divisor) {
  const int row = blockIdx.x * threads + threadIdx.x;
  const float sum = block_sum(batch.loss(row));
  if (threadIdx.x == 0) atomicAdd(total, sum);
  if (row == 0) *divisor = 1;
}

using AtomicSum = void (*)(Batch, float*, float*);

void launch_atomic_sum(const Call& call, AtomicSum kernel, unsigned blocks) {
  zero(call, out<float>(call, 0), sizeof(float));
  launch(call, kernel, {blocks, threads}, batch_of(call), out<float>(call, 0), out<float>(call, 1));
}

template <AtomicSum kernel>
void run_thread_per_row(const Call& call) {
  launch_atomic_sum(call, kernel, blocks_for(batch_of(call).rows, threads));
}

// Step 4. Only as many blocks as the GPU holds at once. A thread adds up many rows by itself before it meets others.
__device__ float thread_sum(Batch batch) {
  float sum = 0;
  for (int row = blockIdx.x * threads + threadIdx.x; row < batch.rows; row += gridDim.x * threads)
    sum += batch.loss(row);
  return sum;
}

__global__ void sum_in_registers(Batch batch, float* total, float* divisor) {
  const float sum = block_sum(thread_sum(batch));
  if (threadIdx.x == 0) atomicAdd(total, sum);
  if (blockIdx.x == 0 && threadIdx.x == 0) *divisor = 1;
}

unsigned few_blocks(const Call& call) {
  return std::min<unsigned>(blocks_for(call.input(1).numel(), threads), 8 * multiprocessors(call));
}

void run_in_registers(const Call& call) { launch_atomic_sum(call, sum_in_registers, few_blocks(call)); }

// Step 5. No atomics. Each block has a place for its sum, and a second launch adds those up in a fixed order.
__global__ void sum_to_partials(Batch batch, float* partials) {
  const float sum = block_sum(thread_sum(batch));
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void sum_of_partials(const float* partials, unsigned count, float* total, float* divisor) {
  float sum = 0;
  for (unsigned i = threadIdx.x; i < count; i += threads) sum += partials[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    *total = sum;
    *divisor = 1;
  }
}

size_t partials_bytes(const Call& call) { return few_blocks(call) * sizeof(float); }

void run_in_order(const Call& call) {
  const unsigned blocks = few_blocks(call);
  auto* partials = call.scratch<float>();
  launch(call, sum_to_partials, {blocks, threads}, batch_of(call), partials);
  launch(call, sum_of_partials, {1, threads}, partials, blocks, out<float>(call, 0), out<float>(call, 1));
}

bool is_sum(const Call& call) { return is_batch_with(call, kiln::Reduction::sum); }

Step with_atomics(const char* name, void (*run)(const Call&)) {
  return {.op = "nll_loss", .name = name, .accepts = is_sum, .run = run, .repeatable = false};
}

const Steps steps = {
    with_atomics("1 an atomic for each row", run_thread_per_row<sum_by_atomics>),
    with_atomics("2 shared-memory tree", run_thread_per_row<sum_by_tree>),
    with_atomics("3 warp shuffles", run_thread_per_row<sum_by_shuffles>),
    with_atomics("4 registers first", run_in_registers),
    {.op = "nll_loss", .name = "5 fixed order", .accepts = is_sum, .scratch = partials_bytes, .run = run_in_order},
};

}  // namespace
}  // namespace lesson
