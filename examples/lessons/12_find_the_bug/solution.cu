// The solution of exercise 12. Each change has a comment that starts with "Mended".
#include "12_find_the_bug/matrices.h"

namespace lesson {
namespace {

// 1. y = x * sigmoid(x)
__global__ void silu_backward(Input x, Input dy, Output dx) {
  const int i = thread_number();
  if (i >= x.size()) return;
  const float sigmoid = 1 / (1 + expf(-x[i]));
  // Mended: by the product rule, the slope of the sigmoid is multiplied by x.
  dx[i] = dy[i] * (sigmoid + x[i] * sigmoid * (1 - sigmoid));
}

void run_silu(const Call& call) {
  launch(call, silu_backward, cover(x_of(call).size()), x_of(call), dy_of(call), dx_of(call));
}

// 2. y[row] = the mean of x[row]
__global__ void row_mean_backward(Input dy, Output dx) {
  const int i = thread_number();
  // Mended: a row has `columns` elements. A square matrix hides the difference.
  if (i < dx.size()) dx[i] = dy[i / dx.columns] / dx.columns;
}

void run_row_mean(const Call& call) {
  launch(call, row_mean_backward, cover(dx_of(call).size()), dy_of(call), dx_of(call));
}

// 3. y = tanh(x), with two elements for each thread
__global__ void tanh_backward(Input x, Input dy, Output dx) {
  for (int i = 2 * thread_number(); i < min(2 * thread_number() + 2, x.size()); ++i) {
    const float y = tanhf(x[i]);
    dx[i] = dy[i] * (1 - y * y);
  }
}

void run_tanh(const Call& call) {
  // Mended: round up. It showed only where the pairs filled whole blocks, with one element over.
  launch(call, tanh_backward, cover((x_of(call).size() + 1) / 2), x_of(call), dy_of(call), dx_of(call));
}

// 4. y[row][column] = other[row][column] + x[column], where x is a bias
__global__ void bias_backward(Input dy, Output dx) {
  const int column = thread_number();
  if (column >= dy.columns) return;
  // Mended: an output starts with whatever its memory last held, so the sum starts in a register.
  float sum = 0;
  for (int row = 0; row < dy.rows; ++row) sum += dy(row, column);
  dx[column] = sum;
}

void run_bias(const Call& call) { launch(call, bias_backward, cover(dx_of(call).size()), dy_of(call), dx_of(call)); }

// 5. y = matmul(x, weight)
__global__ void matmul_backward(Input weight, Input dy, Output dx) {
  const int i = thread_number(), row = i / dx.columns, column = i % dx.columns;
  if (i >= dx.size()) return;
  float sum = 0;
  // Mended: dx is dy times the weight's transpose. The old index only reshaped the weight.
  for (int j = 0; j < dy.columns; ++j) sum += dy(row, j) * weight(column, j);
  dx[i] = sum;
}

void run_matmul(const Call& call) {
  launch(call, matmul_backward, cover(dx_of(call).size()), other_of(call), dy_of(call), dx_of(call));
}

// 6. y = log(1 + exp(x))
__global__ void softplus_backward(Input x, Input dy, Output dx) {
  const int i = thread_number();
  if (i >= x.size()) return;
  // Mended: infinity over infinity is NaN. In this form, an exp that overflows gives the right answer, 0.
  dx[i] = dy[i] / (1 + expf(-x[i]));
}

void run_softplus(const Call& call) {
  launch(call, softplus_backward, cover(x_of(call).size()), x_of(call), dy_of(call), dx_of(call));
}

// 7. y[row][t] = the sum over k of taps[k] * x[row][t - k], where x is 0 before its row starts
__global__ void filter_backward(Input taps, Input dy, Output dx) {
  const int i = thread_number(), row = i / dx.columns, t = i % dx.columns;
  if (i >= dx.size()) return;
  float sum = 0;
  // Mended: <= read the first element of the next row, and after the last row went out of bounds.
  for (int k = 0; k < taps.size() && t + k < dy.columns; ++k) sum += taps[k] * dy(row, t + k);
  dx[i] = sum;
}

void run_filter(const Call& call) {
  launch(call, filter_backward, cover(dx_of(call).size()), other_of(call), dy_of(call), dx_of(call));
}

// 8. y[row] = log_softmax(x[row]), with a block for each row. No x is large.
__device__ float sum_over_block(float value) {
  __shared__ float sums[block_threads];
  sums[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = block_threads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    __syncthreads();
  }
  const float total = sums[0];
  __syncthreads();  // Mended: all must have read the total before the next call overwrites it.
  return total;
}

__global__ void log_softmax_backward(Input x, Input dy, Output dx) {
  const int row = blockIdx.x;
  float powers = 0, upstream = 0;
  for (int i = threadIdx.x; i < x.columns; i += block_threads) {
    powers += expf(x(row, i));
    upstream += dy(row, i);
  }
  powers = sum_over_block(powers);
  upstream = sum_over_block(upstream);
  for (int i = threadIdx.x; i < x.columns; i += block_threads)
    dx(row, i) = dy(row, i) - expf(x(row, i)) / powers * upstream;
}

void run_log_softmax(const Call& call) {
  launch(call, log_softmax_backward, {blocks_for(x_of(call).rows, 1), block_threads}, x_of(call), dy_of(call),
         dx_of(call));
}

// 9. y[token] = x[ids[token]], where x is a table of embeddings
__global__ void embedding_backward(const int64_t* ids, Input dy, Output dx) {
  const int column = thread_number();
  if (column >= dy.columns) return;
  for (int token = blockIdx.y; token < dy.rows; token += gridDim.y) dx(ids[token], column) += dy(token, column);
}

void run_embedding(const Call& call) {
  zero(call, call.output().raw_data(), call.output().nbytes());
  // Mended: two blocks added to one row when an id came twice. Now one thread has all of a column. atomicAdd would lose
  // no term either, but would give other bits in each run.
  const dim3 blocks(blocks_for(dy_of(call).columns, block_threads), 1);
  launch(call, embedding_backward, {blocks, block_threads}, in<int64_t>(call, 1), dy_of(call), dx_of(call));
}

// 10. y[row] = x[row] / its length, with a warp for each row of at most 32 elements
__global__ void unit_rows_backward(Input x, Input dy, Output dx) {
  const int row = blockIdx.x, i = threadIdx.x;
  // Mended: what a shuffle takes from a lane that has returned is undefined. The spare lanes stay, and bring zeros.
  const bool is_inside = i < x.columns;
  const float own = is_inside ? x(row, i) : 0, upstream = is_inside ? dy(row, i) : 0;
  float squares = own * own, dot = own * upstream;
  for (int mask = 16; mask > 0; mask /= 2) {
    squares += __shfl_xor_sync(0xffffffff, squares, mask);
    dot += __shfl_xor_sync(0xffffffff, dot, mask);
  }
  if (is_inside) dx(row, i) = (upstream - own * dot / squares) * rsqrtf(squares);
}

void run_unit_rows(const Call& call) {
  launch(call, unit_rows_backward, {blocks_for(x_of(call).rows, 1), 32}, x_of(call), dy_of(call), dx_of(call));
}

const Steps steps = {
    {.op = "silu_backward", .name = "1 silu", .run = run_silu},
    {.op = "row_mean_backward", .name = "2 row mean", .run = run_row_mean},
    {.op = "tanh_backward", .name = "3 tanh", .run = run_tanh},
    {.op = "bias_backward", .name = "4 bias", .run = run_bias},
    {.op = "matmul_backward", .name = "5 matmul", .run = run_matmul},
    {.op = "softplus_backward", .name = "6 softplus", .run = run_softplus},
    {.op = "filter_backward", .name = "7 filter", .run = run_filter},
    {.op = "log_softmax_backward", .name = "8 log softmax", .run = run_log_softmax},
    {.op = "embedding_backward", .name = "9 embedding", .run = run_embedding},
    {.op = "unit_rows_backward", .name = "10 unit rows", .run = run_unit_rows},
};

}  // namespace
}  // namespace lesson
