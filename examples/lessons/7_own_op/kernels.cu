// Lesson 7: the GPU kernels of snake(x, alpha) = x + sin²(alpha x) / alpha, which snake.cpp defines as an op.
#include "harness/steps.h"

namespace lesson {
namespace {

// A block is 32 columns wide, so that accesses are coalesced and a thread needs only one alpha. Its warps take turns
// down a band of rows.
constexpr int lanes = 32, warps = 8, band_rows = 256;

int rows_of(const Call& call) { return static_cast<int>(call.input(0).size(0)); }
int columns_of(const Call& call) { return static_cast<int>(call.input(0).size(1)); }

/// Whether a grid holds the bands, and an int each offset.
bool fits(const Call& call) { return call.input(0).size(0) < 1 << 23 && call.input(0).numel() < 1 << 30; }

LaunchShape in_bands(const Call& call) {
  return {dim3(blocks_for(columns_of(call), lanes), blocks_for(rows_of(call), band_rows)), dim3(lanes, warps)};
}

// Step 1. The forward pass: x is read once and y written once, where each of five ops would do both.
__global__ void snake_forward(const float* x, const float* alpha, float* y, int rows, int columns) {
  const int column = blockIdx.x * lanes + threadIdx.x, top = blockIdx.y * band_rows;
  if (column >= columns) return;
  const float a = alpha[column], inverse = 1 / a;
  for (int row = top + threadIdx.y; row < top + band_rows && row < rows; row += warps) {
    const float value = x[row * columns + column], sine = sinf(a * value);
    y[row * columns + column] = value + sine * sine * inverse;
  }
}

void run_forward(const Call& call) {
  launch(call, snake_forward, in_bands(call), in<float>(call, 0), in<float>(call, 1), out<float>(call), rows_of(call),
         columns_of(call));
}

// Step 2. Both gradients in one pass. Alpha's is a sum down a column, so give each column to one thread.
struct Slopes {
  float by_x, by_alpha;
};

__device__ __forceinline__ Slopes slopes_at(float x, float alpha, float inverse) {
  const float sine = sinf(alpha * x), twice = 2 * sine * cosf(alpha * x), ratio = sine * inverse;
  return {1 + twice, x * twice * inverse - ratio * ratio};
}

__global__ void snake_grad_columns(const float* x, const float* alpha, const float* dy, float* dx, float* dalpha,
                                   int rows, int columns) {
  const int column = blockIdx.x * lanes + threadIdx.x;
  if (column >= columns) return;
  const float a = alpha[column], inverse = 1 / a;
  float sum = 0;
  for (int row = 0; row < rows; ++row) {
    const float upstream = dy[row * columns + column];
    const Slopes slopes = slopes_at(x[row * columns + column], a, inverse);
    dx[row * columns + column] = upstream * slopes.by_x;
    sum += upstream * slopes.by_alpha;
  }
  dalpha[column] = sum;
}

void run_columns(const Call& call) {
  launch(call, snake_grad_columns, {blocks_for(columns_of(call), lanes), lanes}, in<float>(call, 0), in<float>(call, 1),
         in<float>(call, 2), out<float>(call, 0), out<float>(call, 1), rows_of(call), columns_of(call));
}

// Step 3. Enough threads to fill the GPU: each band sums its part of a column, and a second launch adds the parts.
__global__ void snake_grad_bands(const float* x, const float* alpha, const float* dy, float* dx, float* parts, int rows,
                                 int columns) {
  __shared__ float of_warps[warps][lanes];
  const int column = blockIdx.x * lanes + threadIdx.x, top = blockIdx.y * band_rows;
  float sum = 0;
  if (column < columns) {  // no early return, since every thread must reach the barrier
    const float a = alpha[column], inverse = 1 / a;
    for (int row = top + threadIdx.y; row < top + band_rows && row < rows; row += warps) {
      const float upstream = dy[row * columns + column];
      const Slopes slopes = slopes_at(x[row * columns + column], a, inverse);
      dx[row * columns + column] = upstream * slopes.by_x;
      sum += upstream * slopes.by_alpha;
    }
  }
  of_warps[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;
  for (int warp = 1; warp < warps; ++warp) sum += of_warps[warp][threadIdx.x];
  parts[blockIdx.y * columns + column] = sum;
}

__global__ void add_parts(const float* parts, float* dalpha, int bands, int columns) {
  const int column = blockIdx.x * lanes + threadIdx.x;
  if (column >= columns) return;
  float sum = 0;
  for (int band = 0; band < bands; ++band) sum += parts[band * columns + column];
  dalpha[column] = sum;
}

size_t bytes_of_parts(const Call& call) { return in_bands(call).blocks.y * call.output(1).nbytes(); }

void run_bands(const Call& call) {
  const LaunchShape shape = in_bands(call);
  launch(call, snake_grad_bands, shape, in<float>(call, 0), in<float>(call, 1), in<float>(call, 2), out<float>(call, 0),
         call.scratch<float>(), rows_of(call), columns_of(call));
  launch(call, add_parts, {shape.blocks.x, lanes}, call.scratch<float>(), out<float>(call, 1),
         static_cast<int>(shape.blocks.y), columns_of(call));
}

const Steps steps = {
    {.op = "snake", .name = "1 one pass", .accepts = fits, .run = run_forward},
    {.op = "snake_grad", .name = "2 a thread a column", .accepts = fits, .run = run_columns},
    {.op = "snake_grad", .name = "3 bands of rows", .accepts = fits, .scratch = bytes_of_parts, .run = run_bands},
};

}  // namespace
}  // namespace lesson
