// Lesson 10: the running sum along each row of n elements, and its gradient. README.md explains each step.
#include "10_scan/lines.h"
#include "harness/steps.h"

namespace lesson {
namespace {

constexpr int threads = 256;

unsigned rows_of(const Call& call) { return static_cast<unsigned>(call.input(0).size(0)); }
int length_of(const Call& call) { return static_cast<int>(call.input(0).size(1)); }

// Step 1. The plain loop, with a thread for each row.
__global__ void scan_serial(const float* x, float* y, unsigned rows, int n) {
  const unsigned row = blockIdx.x * threads + threadIdx.x;
  if (row >= rows) return;
  float sum = 0;
  for (int i = 0; i < n; ++i) {
    sum += x[row * n + i];
    y[row * n + i] = sum;
  }
}

void run_serial(const Call& call) {
  launch(call, scan_serial, {blocks_for(rows_of(call), threads), threads}, in<float>(call, 0), out<float>(call),
         rows_of(call), length_of(call));
}

/// What a block's scan of one number for each thread gives a thread.
struct Sums {
  float up_to_own, of_block;
};

// Step 2. Doubling: after the round at each distance, a thread has the sum of twice that many elements.
__device__ Sums scan_by_doubling(float value) {
  __shared__ float sums[threads];
  sums[threadIdx.x] = value;
  for (unsigned distance = 1; distance < threads; distance *= 2) {
    __syncthreads();
    if (threadIdx.x >= distance) value += sums[threadIdx.x - distance];
    __syncthreads();  // all have read before any writes
    sums[threadIdx.x] = value;
  }
  __syncthreads();
  const float total = sums[threads - 1];
  __syncthreads();
  return {value, total};
}

// Step 3. Each warp doubles by shuffles, and then adds the totals of the warps before it.
__device__ Sums scan_by_shuffles(float value) {
  __shared__ float of_warp[threads / 32];
  const unsigned lane = threadIdx.x % 32, own_warp = threadIdx.x / 32;
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(0xffffffff, value, distance);
    if (lane >= distance) value += earlier;
  }
  if (lane == 31) of_warp[own_warp] = value;
  __syncthreads();
  float total = 0;
  for (unsigned warp = 0; warp < threads / 32; ++warp) {
    if (warp == own_warp) value += total;
    total += of_warp[warp];
  }
  __syncthreads();
  return {value, total};
}

/// A row is cut into parts of `length` elements. Block (part, row) takes one.
struct Parts {
  int n, length;
  bool is_reversed = false;

  __device__ int first() const { return blockIdx.x * length; }
  __device__ int end() const { return min(first() + length, n); }
  /// Where the i-th element that the scan meets lies.
  __device__ int place(int i) const { return blockIdx.y * n + (is_reversed ? n - 1 - i : i); }
};

// A block walks along its part a tile at a time, and carries the sum so far. `totals` may hold the running sum of the
// parts' totals, from which it then starts. A thread reads its element before it writes it, so y may be x.
template <bool by_shuffles>
__global__ void scan_parts(const float* x, float* y, Parts parts, const float* totals) {
  float carry = blockIdx.x > 0 ? totals[blockIdx.y * gridDim.x + blockIdx.x - 1] : 0;
  for (int tile = parts.first(); tile < parts.end(); tile += threads) {
    const int i = tile + threadIdx.x;
    const float value = i < parts.end() ? x[parts.place(i)] : 0;
    const Sums sums = by_shuffles ? scan_by_shuffles(value) : scan_by_doubling(value);
    if (i < parts.end()) y[parts.place(i)] = carry + sums.up_to_own;
    carry += sums.of_block;
  }
}

template <bool by_shuffles>
void run_whole_rows(const Call& call) {
  launch(call, scan_parts<by_shuffles>, {dim3(1, rows_of(call)), threads}, in<float>(call, 0), out<float>(call),
         Parts{length_of(call), length_of(call)}, nullptr);
}

// Step 4. Many blocks to a row: total each part, scan the totals, and scan each part from there.
constexpr int part_length = 4 * threads;

__global__ void total_parts(const float* x, float* totals, Parts parts) {
  float sum = 0;
  for (int i = parts.first() + threadIdx.x; i < parts.end(); i += threads) sum += x[parts.place(i)];
  const float total = scan_by_shuffles(sum).of_block;
  if (threadIdx.x == 0) totals[blockIdx.y * gridDim.x + blockIdx.x] = total;
}

dim3 grid_of_parts(const Call& call) { return {blocks_for(length_of(call), part_length), rows_of(call)}; }
size_t bytes_of_totals(const Call& call) { return sizeof(float) * grid_of_parts(call).x * rows_of(call); }

/// Leaves the running sum of each row's parts in the scratch memory.
void scan_totals(const Call& call, const Parts& parts) {
  const int count = static_cast<int>(grid_of_parts(call).x);
  float* const totals = call.scratch<float>();
  launch(call, total_parts, {grid_of_parts(call), threads}, in<float>(call, 0), totals, parts);
  launch(call, scan_parts<true>, {dim3(1, rows_of(call)), threads}, totals, totals, Parts{count, count}, nullptr);
}

template <bool from_the_end>
void run_parts(const Call& call) {
  const Parts parts = {length_of(call), part_length, from_the_end};
  scan_totals(call, parts);
  launch(call, scan_parts<true>, {grid_of_parts(call), threads}, in<float>(call, 0), out<float>(call), parts,
         call.scratch<float>());
}

// Step 5. The gradient is the sum from each element to the row's end: the row's total, less all that comes before.
__global__ void subtract_from_total(const float* dy, float* dx, Parts parts, const float* totals) {
  const float total = totals[blockIdx.y * gridDim.x + gridDim.x - 1];
  for (int i = parts.first() + threadIdx.x; i < parts.end(); i += threads)
    dx[parts.place(i)] = total - dx[parts.place(i)] + dy[parts.place(i)];
}

void run_from_total(const Call& call) {
  run_parts<false>(call);
  launch(call, subtract_from_total, {grid_of_parts(call), threads}, in<float>(call, 0), out<float>(call),
         Parts{length_of(call), part_length}, call.scratch<float>());
}

// Step 6 is step 4 with the row read from its end: see `Parts::place`.

bool forwards(const Call& call) { return scans_rows(call) && !is_reversed(call); }
bool backwards(const Call& call) { return scans_rows(call) && is_reversed(call); }

const Steps steps = {
    {.op = "cumsum", .name = "1 a thread a row", .accepts = forwards, .run = run_serial},
    {.op = "cumsum", .name = "2 doubling", .accepts = forwards, .run = run_whole_rows<false>},
    {.op = "cumsum", .name = "3 shuffles", .accepts = forwards, .run = run_whole_rows<true>},
    {.op = "cumsum",
     .name = "4 parts of rows",
     .accepts = forwards,
     .scratch = bytes_of_totals,
     .run = run_parts<false>},
    {.op = "cumsum",
     .name = "5 from the total",
     .accepts = backwards,
     .scratch = bytes_of_totals,
     .run = run_from_total},
    {.op = "cumsum",
     .name = "6 from the end",
     .accepts = backwards,
     .scratch = bytes_of_totals,
     .run = run_parts<true>},
};

}  // namespace
}  // namespace lesson
