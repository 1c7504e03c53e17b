// Lesson 6: conv2d with 5 by 5 filters and padding 2, and both gradients. README.md explains each step.
#include "harness/steps.h"
#include "kiln/kernel/conv2d_attrs.h"

namespace lesson {
namespace {

constexpr int side = 5, taps = side * side, pad = side / 2;
constexpr int lanes = 32;

/// x is [images, channels, height, width], the weight [filters, channels, 5, 5], and y [images, filters, height,
/// width].
struct Sizes {
  int images, channels, filters, height, width;
};

Sizes sizes_of(const kiln::Tensor& x, const kiln::Tensor& y) {
  const auto size = [](const kiln::Tensor& tensor, int dim) { return static_cast<int>(tensor.size(dim)); };
  return {size(x, 0), size(x, 1), size(y, 1), size(x, 2), size(x, 3)};
}

/// Whether it is this lesson's convolution, and small enough for a grid and for offsets of type int.
bool fits(const Call& call, const kiln::Tensor& x, const kiln::Tensor& weight, const kiln::Tensor& y) {
  const kiln::Conv2dOptions options = kiln::conv2d_options(call);
  const bool is_plain = options.stride == 1 && options.dilation == 1 && options.groups == 1 && !call.has_input(2);
  const int64_t planes = x.size(0) * std::max(x.size(1), y.size(1));
  return is_plain && options.padding.size() == pad && weight.size(2) == side && weight.size(3) == side &&
         std::max({planes, x.size(2), x.size(3)}) < 1 << 16 && std::max({x.numel(), y.numel()}) < 1 << 30 &&
         weight.numel() < 1 << 20 && x.numel() > 0 && y.numel() > 0;
}

bool fits_forward(const Call& call) { return fits(call, call.input(0), call.input(1), call.output()); }
bool fits_input_grad(const Call& call) { return fits(call, call.output(), call.input(1), call.input(0)); }
bool fits_weight_grad(const Call& call) { return fits(call, call.input(0), call.output(), call.input(1)); }

/// One channel of one image, in a tensor of `channels` channels.
template <class T>
__device__ __forceinline__ T* plane_of(T* tensor, Sizes s, int channels, int image, int channel) {
  return tensor + (image * channels + channel) * s.height * s.width;
}

/// A pixel, or the padding's zero.
__device__ __forceinline__ float pixel(const float* plane, Sizes s, int row, int column) {
  return row >= 0 && row < s.height && column >= 0 && column < s.width ? plane[row * s.width + column] : 0;
}

// Step 1. A thread for each element of y, with the lanes side by side in a row.
constexpr int short_rows = 8;

__global__ void each_output(const float* x, const float* weight, float* y, Sizes s) {
  const int row = blockIdx.y * short_rows + threadIdx.y, column = blockIdx.x * lanes + threadIdx.x;
  const int image = blockIdx.z / s.filters, filter = blockIdx.z % s.filters;
  if (row >= s.height || column >= s.width) return;
  float sum = 0;
  for (int channel = 0; channel < s.channels; ++channel) {
    const float* plane = plane_of(x, s, s.channels, image, channel);
    const float* weights = weight + (filter * s.channels + channel) * taps;
#pragma unroll
    for (int tap = 0; tap < taps; ++tap)
      sum += pixel(plane, s, row + tap / side - pad, column + tap % side - pad) * weights[tap];
  }
  plane_of(y, s, s.filters, image, filter)[row * s.width + column] = sum;
}

// Step 2. The block copies its tile of a channel, with a halo of two pixels all round, to shared memory.
constexpr int tile_columns = lanes + 2 * pad;

/// `top` and `left` are the place of the tile's first output in the image.
template <int Threads, int Rows>
__device__ __forceinline__ void load_tile(float (&tile)[Rows][tile_columns], const float* plane, Sizes s, int top,
                                          int left) {
  constexpr int count = Rows * tile_columns, turns = (count + Threads - 1) / Threads;
  const int thread = threadIdx.y * lanes + threadIdx.x;
  float values[turns];  // a store waits for its load, so ask for all of them before storing any
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int i = turn * Threads + thread;
    values[turn] = i < count ? pixel(plane, s, top + i / tile_columns - pad, left + i % tile_columns - pad) : 0;
  }
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int i = turn * Threads + thread;
    if (i < count) tile[i / tile_columns][i % tile_columns] = values[turn];
  }
}

__global__ void halo_tile(const float* x, const float* weight, float* y, Sizes s) {
  __shared__ float tile[short_rows + 2 * pad][tile_columns];
  __shared__ float weights[taps];
  const int top = blockIdx.y * short_rows, left = blockIdx.x * lanes;
  const int image = blockIdx.z / s.filters, filter = blockIdx.z % s.filters;
  const int lane = threadIdx.x, warp = threadIdx.y;
  float sum = 0;
  for (int channel = 0; channel < s.channels; ++channel) {
    load_tile<short_rows * lanes>(tile, plane_of(x, s, s.channels, image, channel), s, top, left);
    if (warp == 0 && lane < taps) weights[lane] = weight[(filter * s.channels + channel) * taps + lane];
    __syncthreads();
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) sum += tile[warp + tap / side][lane + tap % side] * weights[tap];
    __syncthreads();
  }
  if (top + warp < s.height && left + lane < s.width)
    plane_of(y, s, s.filters, image, filter)[(top + warp) * s.width + left + lane] = sum;
}

void run_short(const Call& call, void (*kernel)(const float*, const float*, float*, Sizes)) {
  const Sizes s = sizes_of(call.input(0), call.output());
  const dim3 blocks(blocks_for(s.width, lanes), blocks_for(s.height, short_rows), s.images * s.filters);
  launch(call, kernel, {blocks, dim3(lanes, short_rows)}, in<float>(call, 0), in<float>(call, 1), out<float>(call), s);
}

// Step 3, with Filters = 1. A thread sums a strip of eight outputs, one below the other, in registers.
// Step 4, with Filters = 4. It does so for four filters at once.
constexpr int strip = 8, warps = 4, tall_rows = warps * strip, threads = warps * lanes;

/// Where the weights lie. Step 5 needs them in another order.
struct Weights {
  const float* first;
  int filter_stride, channel_stride, tap_stride;
};

template <int Filters>
__global__ void __launch_bounds__(threads) strips(const float* x, Weights weight, float* y, Sizes s) {
  __shared__ float tile[tall_rows + 2 * pad][tile_columns];
  __shared__ float weights[taps][Filters];
  const int top = blockIdx.y * tall_rows, left = blockIdx.x * lanes;
  const int teams = (s.filters + Filters - 1) / Filters;
  const int image = blockIdx.z / teams, first_filter = blockIdx.z % teams * Filters;
  const int lane = threadIdx.x, strip_top = threadIdx.y * strip, thread = threadIdx.y * lanes + lane;
  float sums[Filters][strip] = {};
  for (int channel = 0; channel < s.channels; ++channel) {
    load_tile<threads>(tile, plane_of(x, s, s.channels, image, channel), s, top, left);
    static_assert(taps * Filters <= threads);
    if (const int tap = thread / Filters, filter = first_filter + thread % Filters; tap < taps) {
      const int at = filter * weight.filter_stride + channel * weight.channel_stride + tap * weight.tap_stride;
      weights[tap][thread % Filters] = filter < s.filters ? weight.first[at] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int across = 0; across < side; ++across) {
      float column[strip + 2 * pad];  // all that this column of the filters meets, as it slides down the strip
#pragma unroll
      for (int i = 0; i < strip + 2 * pad; ++i) column[i] = tile[strip_top + i][lane + across];
#pragma unroll
      for (int down = 0; down < side; ++down) {
#pragma unroll
        for (int f = 0; f < Filters; ++f) {
          const float w = weights[down * side + across][f];
#pragma unroll
          for (int i = 0; i < strip; ++i) sums[f][i] += column[i + down] * w;
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int f = 0; f < Filters; ++f) {
#pragma unroll
    for (int i = 0; i < strip; ++i) {
      const int row = top + strip_top + i;
      if (first_filter + f < s.filters && row < s.height && left + lane < s.width)
        plane_of(y, s, s.filters, image, first_filter + f)[row * s.width + left + lane] = sums[f][i];
    }
  }
}

template <int Filters>
void launch_strips(const Call& call, Weights weight) {
  const Sizes s = sizes_of(call.input(0), call.output());
  const dim3 blocks(blocks_for(s.width, lanes), blocks_for(s.height, tall_rows),
                    s.images * blocks_for(s.filters, Filters));
  launch(call, strips<Filters>, {blocks, dim3(lanes, warps)}, in<float>(call, 0), weight, out<float>(call), s);
}

template <int Filters>
void run_strips(const Call& call) {
  const int channels = call.input(1).size(1);
  launch_strips<Filters>(call, {in<float>(call, 1), channels * taps, taps, 1});
}

// Step 5. The input's gradient is step 4 on dy, with filters and channels swapped and the taps read from last to first.
void run_input_grad(const Call& call) {
  const int channels = call.input(1).size(1);
  launch_strips<4>(call, {in<float>(call, 1) + (taps - 1), taps, channels * taps, -1});
}

// Step 6. A weight's gradient sums dy times a shifted x, over the whole batch. A block takes one weight.
/// Adds up each of `values` over the block, in a fixed order, and writes the totals side by side.
template <int Count>
__device__ __forceinline__ void write_block_sums(const float (&values)[Count], float* totals) {
  __shared__ float of_warps[warps][Count];
  const int lane = threadIdx.x, warp = threadIdx.y;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    float sum = values[i];
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_down_sync(0xFFFFFFFFU, sum, distance);
    if (lane == 0) of_warps[warp][i] = sum;
  }
  __syncthreads();
  if (warp != 0 || lane >= Count) return;
  float total = 0;
  for (int i = 0; i < warps; ++i) total += of_warps[i][lane];
  totals[lane] = total;
}

__global__ void each_weight(const float* x, const float* dy, float* dweight, Sizes s) {
  const int tap = blockIdx.x % taps, pair = blockIdx.x / taps;
  float sum[1] = {};
  for (int image = 0; image < s.images; ++image) {
    const float* x_plane = plane_of(x, s, s.channels, image, pair % s.channels);
    const float* dy_plane = plane_of(dy, s, s.filters, image, pair / s.channels);
    for (int row = threadIdx.y; row < s.height; row += warps) {
      for (int column = threadIdx.x; column < s.width; column += lanes) {
        const float under_tap = pixel(x_plane, s, row + tap / side - pad, column + tap % side - pad);
        sum[0] += dy_plane[row * s.width + column] * under_tap;
      }
    }
  }
  write_block_sums(sum, dweight + blockIdx.x);
}

void run_each_weight(const Call& call) {
  launch(call, each_weight, {blocks_for(call.output().numel(), 1), dim3(lanes, warps)}, in<float>(call, 0),
         in<float>(call, 1), out<float>(call), sizes_of(call.input(0), call.input(1)));
}

// Step 7. A block takes all 25 weights between one filter and one channel, in registers, for one image.
__global__ void __launch_bounds__(threads) each_pair(const float* x, const float* dy, float* parts, Sizes s) {
  __shared__ float tile[tall_rows + 2 * pad][tile_columns];
  const int pair = blockIdx.x, image = blockIdx.y, lane = threadIdx.x, strip_top = threadIdx.y * strip;
  const float* x_plane = plane_of(x, s, s.channels, image, pair % s.channels);
  const float* dy_plane = plane_of(dy, s, s.filters, image, pair / s.channels);
  float sums[taps] = {};
  for (int top = 0; top < s.height; top += tall_rows) {
    for (int left = 0; left < s.width; left += lanes) {
      load_tile<threads>(tile, x_plane, s, top, left);
      float upstream[strip];  // no other thread needs these, so they skip shared memory
#pragma unroll
      for (int i = 0; i < strip; ++i) upstream[i] = pixel(dy_plane, s, top + strip_top + i, left + lane);
      __syncthreads();
#pragma unroll
      for (int across = 0; across < side; ++across) {
        float column[strip + 2 * pad];
#pragma unroll
        for (int i = 0; i < strip + 2 * pad; ++i) column[i] = tile[strip_top + i][lane + across];
#pragma unroll
        for (int down = 0; down < side; ++down) {
#pragma unroll
          for (int i = 0; i < strip; ++i) sums[down * side + across] += column[i + down] * upstream[i];
        }
      }
      __syncthreads();
    }
  }
  write_block_sums(sums, parts + (int64_t{image} * gridDim.x + pair) * taps);
}

/// A second launch adds the images' parts, always in the same order.
__global__ void add_parts(const float* parts, float* dweight, int weights, int images) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= weights) return;
  float total = 0;
  for (int image = 0; image < images; ++image) total += parts[int64_t{image} * weights + i];
  dweight[i] = total;
}

size_t bytes_of_parts(const Call& call) { return call.input(0).size(0) * call.output().nbytes(); }

void run_each_pair(const Call& call) {
  const Sizes s = sizes_of(call.input(0), call.input(1));
  const int weights = s.filters * s.channels * taps;
  launch(call, each_pair, {dim3(s.filters * s.channels, s.images), dim3(lanes, warps)}, in<float>(call, 0),
         in<float>(call, 1), call.scratch<float>(), s);
  launch(call, add_parts, {blocks_for(weights, threads), threads}, call.scratch<float>(), out<float>(call), weights,
         s.images);
}

void run_each_output(const Call& call) { run_short(call, each_output); }
void run_halo_tile(const Call& call) { run_short(call, halo_tile); }

const Steps steps = {
    {.op = "conv2d", .name = "1 a thread an output", .accepts = fits_forward, .run = run_each_output},
    {.op = "conv2d", .name = "2 tile with a halo", .accepts = fits_forward, .run = run_halo_tile},
    {.op = "conv2d", .name = "3 strips in registers", .accepts = fits_forward, .run = run_strips<1>},
    {.op = "conv2d", .name = "4 four filters at once", .accepts = fits_forward, .run = run_strips<4>},
    {.op = "conv2d_input_grad", .name = "5 mirrored filters", .accepts = fits_input_grad, .run = run_input_grad},
    {.op = "conv2d_weight_grad", .name = "6 a block a weight", .accepts = fits_weight_grad, .run = run_each_weight},
    {.op = "conv2d_weight_grad",
     .name = "7 25 weights at once",
     .accepts = fits_weight_grad,
     .scratch = bytes_of_parts,
     .run = run_each_pair},
};

}  // namespace
}  // namespace lesson
