// Lesson 11: the backward pass of layer norm. README.md derives it, and explains each step. For each row,
//
//   normal = (x - mean) * rstd      g = dy * weight      dx = rstd * (g - mean(g) - normal * mean(g * normal))
//
// and down each column, dweight is the sum of dy * normal, and dbias the sum of dy.
#include "11_layer_norm/rows.h"

namespace lesson {
namespace {

struct Statistics {
  float mean, rstd;
};

/// The last pass over a row. It also leaves the row's statistics for `sum_columns`.
__device__ void write_row(const Norm& norm, int row, Statistics own, float level, float slope, Statistics* saved) {
  for (int i = threadIdx.x; i < norm.n; i += 32) {
    const int at = row * norm.n + i;
    const float normal = (norm.x[at] - own.mean) * own.rstd;
    norm.dx[at] = own.rstd * (norm.dy[at] * norm.weight[i] - level - normal * slope);
  }
  if (threadIdx.x == 0) saved[row] = own;
}

// Step 1. The formula line by line: each sum needs the one before it, and takes a pass of its own.
__global__ void rows_in_passes(Norm norm, Statistics* saved) {
  const int row = warp_number(), n = norm.n;
  if (row >= norm.rows) return;
  const float *x = norm.x + row * n, *dy = norm.dy + row * n;
  float sum = 0, squares = 0, level = 0, slope = 0;
  for (int i = threadIdx.x; i < n; i += 32) sum += x[i];
  const float mean = warp_sum(sum) / n;
  for (int i = threadIdx.x; i < n; i += 32) {
    const float deviation = x[i] - mean;
    squares += deviation * deviation;
  }
  const float rstd = rsqrtf(warp_sum(squares) / n + norm.eps);
  for (int i = threadIdx.x; i < n; i += 32) {
    const float g = dy[i] * norm.weight[i];
    level += g;
    slope += g * (x[i] - mean) * rstd;
  }
  write_row(norm, row, {mean, rstd}, warp_sum(level) / n, warp_sum(slope) / n, saved);
}

// Step 2. Multiply the brackets out, and all four sums fit in one pass. That loses digits.
__global__ void rows_from_raw_sums(Norm norm, Statistics* saved) {
  const int row = warp_number(), n = norm.n;
  if (row >= norm.rows) return;
  float sum_x = 0, sum_xx = 0, sum_g = 0, sum_gx = 0;
  for (int i = threadIdx.x; i < n; i += 32) {
    const float x = norm.x[row * n + i], g = norm.dy[row * n + i] * norm.weight[i];
    sum_x += x;
    sum_xx += x * x;
    sum_g += g;
    sum_gx += g * x;
  }
  const float mean = warp_sum(sum_x) / n, level = warp_sum(sum_g) / n;
  const float rstd = rsqrtf(warp_sum(sum_xx) / n - mean * mean + norm.eps);
  write_row(norm, row, {mean, rstd}, level, (warp_sum(sum_gx) / n - level * mean) * rstd, saved);
}

// Step 3. Step 1's passes, over registers. Past the row's end they hold zeros, which add nothing to any sum.
struct HeldRow {
  float normal[per_lane], dy[per_lane];
  Statistics own;

  __device__ void load(const Norm& norm, int row) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int j = 0; j < per_lane; ++j) {
      const int i = 32 * j + threadIdx.x;
      normal[j] = i < norm.n ? norm.x[row * norm.n + i] : 0;
      dy[j] = i < norm.n ? norm.dy[row * norm.n + i] : 0;
      sum += normal[j];
    }
    own.mean = warp_sum(sum) / norm.n;
#pragma unroll
    for (int j = 0; j < per_lane; ++j) {
      const int i = 32 * j + threadIdx.x;
      if (i < norm.n) normal[j] -= own.mean;
      squares += normal[j] * normal[j];
    }
    own.rstd = rsqrtf(warp_sum(squares) / norm.n + norm.eps);
#pragma unroll
    for (float& value : normal) value *= own.rstd;
  }

  __device__ void write_dx(const Norm& norm, int row, const float (&weight)[per_lane]) const {
    float level = 0, slope = 0;
#pragma unroll
    for (int j = 0; j < per_lane; ++j) {
      level += dy[j] * weight[j];
      slope += dy[j] * weight[j] * normal[j];
    }
    level = warp_sum(level) / norm.n;
    slope = warp_sum(slope) / norm.n;
#pragma unroll
    for (int j = 0; j < per_lane; ++j) {
      const int i = 32 * j + threadIdx.x;
      if (i < norm.n) norm.dx[row * norm.n + i] = own.rstd * (dy[j] * weight[j] - level - normal[j] * slope);
    }
  }
};

__device__ void load_weight(const Norm& norm, float (&weight)[per_lane]) {
#pragma unroll
  for (int j = 0; j < per_lane; ++j) {
    const int i = 32 * j + threadIdx.x;
    weight[j] = i < norm.n ? norm.weight[i] : 0;
  }
}

__global__ void rows_in_registers(Norm norm, Statistics* saved) {
  const int row = warp_number();
  if (row >= norm.rows) return;
  float weight[per_lane];
  load_weight(norm, weight);
  HeldRow held;
  held.load(norm, row);
  held.write_dx(norm, row, weight);
  if (threadIdx.x == 0) saved[row] = held.own;
}

// Sums `terms.at(row, column)` down 32 columns, whose rows the block's warps take in turn.
constexpr int column_warps = 8;

template <class Terms>
__global__ void sum_columns(Terms terms, int rows, int n, float* dweight, float* dbias) {
  __shared__ float2 of_warp[column_warps][32];
  const int column = blockIdx.x * 32 + threadIdx.x;
  float for_weight = 0, for_bias = 0;
  for (int row = threadIdx.y; row < rows && column < n; row += column_warps) {
    const float2 term = terms.at(row, column);
    for_weight += term.x;
    for_bias += term.y;
  }
  of_warp[threadIdx.y][threadIdx.x] = make_float2(for_weight, for_bias);
  __syncthreads();
  if (threadIdx.y != 0 || column >= n) return;
  for (int warp = 1; warp < column_warps; ++warp) {
    const float2 other = of_warp[warp][threadIdx.x];
    for_weight += other.x;
    for_bias += other.y;
  }
  dweight[column] = for_weight;
  dbias[column] = for_bias;
}

template <class Terms>
void launch_columns(const Call& call, const Terms& terms, int rows) {
  const int n = norm_of(call).n;
  launch(call, sum_columns<Terms>, {blocks_for(n, 32), dim3(32, column_warps)}, terms, rows, n, out<float>(call, 1),
         out<float>(call, 2));
}

/// In steps 1 to 3, the terms come from x and dy, read once more.
struct TermsFromRows {
  Norm norm;
  const Statistics* saved;

  __device__ float2 at(int row, int column) const {
    const float dy = norm.dy[row * norm.n + column];
    return make_float2(dy * (norm.x[row * norm.n + column] - saved[row].mean) * saved[row].rstd, dy);
  }
};

size_t bytes_of_statistics(const Call& call) { return call.input(0).size(0) * sizeof(Statistics); }

template <void (*rows_kernel)(Norm, Statistics*)>
void run_apart(const Call& call) {
  const Norm norm = norm_of(call);
  launch(call, rows_kernel, in_warps(norm.rows), norm, call.scratch<Statistics>());
  launch_columns(call, TermsFromRows{norm, call.scratch<Statistics>()}, norm.rows);
}

// Step 4. A warp takes a band of rows. A lane has the same columns in each, and sums their terms on the way.
constexpr int band_rows = 16;

__global__ void rows_in_bands(Norm norm, float2* parts) {
  const int band = warp_number();
  if (band * band_rows >= norm.rows) return;
  float weight[per_lane], for_weight[per_lane] = {}, for_bias[per_lane] = {};
  load_weight(norm, weight);
  for (int row = band * band_rows; row < min((band + 1) * band_rows, norm.rows); ++row) {
    HeldRow held;
    held.load(norm, row);
    held.write_dx(norm, row, weight);
#pragma unroll
    for (int j = 0; j < per_lane; ++j) {
      for_weight[j] += held.dy[j] * held.normal[j];
      for_bias[j] += held.dy[j];
    }
  }
#pragma unroll
  for (int j = 0; j < per_lane; ++j) {
    const int i = 32 * j + threadIdx.x;
    if (i < norm.n) parts[band * norm.n + i] = make_float2(for_weight[j], for_bias[j]);
  }
}

struct TermsFromParts {
  const float2* parts;
  int n;

  __device__ float2 at(int band, int column) const { return parts[band * n + column]; }
};

int bands_of(const Call& call) { return static_cast<int>(blocks_for(call.input(0).size(0), band_rows)); }
size_t bytes_of_parts(const Call& call) { return sizeof(float2) * bands_of(call) * call.input(0).size(1); }

void run_bands(const Call& call) {
  launch(call, rows_in_bands, in_warps(bands_of(call)), norm_of(call), call.scratch<float2>());
  launch_columns(call, TermsFromParts{call.scratch<float2>(), norm_of(call).n}, bands_of(call));
}

Step step(const char* name, size_t (*scratch)(const Call&), void (*run)(const Call&)) {
  return {.op = "layer_norm_grad", .name = name, .accepts = fits_a_warp<true>, .scratch = scratch, .run = run};
}

const Steps steps = {
    step("1 a pass for each sum", bytes_of_statistics, run_apart<rows_in_passes>),
    step("2 all sums in one pass", bytes_of_statistics, run_apart<rows_from_raw_sums>),
    step("3 row in registers", bytes_of_statistics, run_apart<rows_in_registers>),
    step("4 columns on the way", bytes_of_parts, run_bands),
};

}  // namespace
}  // namespace lesson
