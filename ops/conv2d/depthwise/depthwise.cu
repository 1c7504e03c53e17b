#pragma once

#include "kiln/detail/early_launch.cuh"

// Depthwise convolution of channels-last images. Channels never mix, so a thread keeps to four of them, and a block to
// a slab that is about one cache line of each pixel: threadIdx.x is the place in the slab, and blockIdx.x the slab.
//
// A thread takes a run of neighbouring outputs in one row, and loads each input under them once. The next threadIdx.y
// takes the run below, so the rows that they share come from the L1 cache.
namespace kiln::detail::depthwise {

inline constexpr int most_threads = 128;
inline constexpr int pack = 4;  // channels

using Sums = cuda::Pack<float, pack>;

/// Output i meets tap t at place i * stride + t * dilation - pad, and input j lies at place j * spread.
/// The input's gradient is such a sum too, over the reversed filter, with the convolution's stride as the spread.
struct Axis {
  int in, out, taps, stride, dilation, pad;
  cuda::Divider by_spread;

  /// The input that the two meet, or -1 if there is none.
  __device__ __forceinline__ int input_at(int output, int tap) const {
    const int place = output * stride + tap * dilation - pad;
    const auto [input, between] = by_spread(static_cast<uint32_t>(place < 0 ? 0 : place));
    return place >= 0 && between == 0 && static_cast<int>(input) < in && tap < taps ? static_cast<int>(input) : -1;
  }
};

struct Run {
  int image, row, column;
};

struct Problem {
  Axis rows, columns;
  int channels, runs;
  int first_column;  // of each row's first run: 0, or less to put its first tap on an input
  int first_tap, channel_step, row_step, column_step;  // in the weight
  cuda::Divider by_rows, by_runs_in_row;

  __device__ __forceinline__ Run run_at(int index, int length) const {
    const auto [strip, row] = by_rows(static_cast<uint32_t>(index));
    const auto [image, place] = by_runs_in_row(strip);
    return {static_cast<int>(image), static_cast<int>(row), static_cast<int>(place) * length + first_column};
  }
  /// The offset of a run's first output.
  __device__ __forceinline__ int offset_of(const Run& run) const {
    return ((run.image * rows.out + run.row) * columns.out + run.column) * channels;
  }
};

__device__ __forceinline__ bool is_below(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

/// The inputs that a run meets under a piece of the filter, `Height` by `Width` taps, in registers. Taps can share a
/// register only if the columns' stride and spread are known when compiling, so a wider piece is the filter's whole
/// width, undilated. A piece that is one tap wide serves any columns.
template <int Height, int Width, int Stride = 1, int Spread = 1>
struct Window {
  static constexpr int height = Height, width = Width, spread = Spread;
  static constexpr int run = Width > 3 ? 8 : 4;
  static constexpr int span = ((run - 1) * Stride + Width - 1) / Spread + 1;
  /// How many blocks the registers of a multiprocessor hold; for the weight's gradient, one fewer.
  static constexpr int resident = Height * span > 18 ? 3 : 4;

  /// Calls `meet(r, s, i, inputs)` for tap (r, s) of the piece that starts at tap (top, left) and output i of the run.
  template <class T, class Meet>
  static __device__ __forceinline__ void visit(const Problem& p, const T* in, const Run& at, int top, int left,
                                               const Meet& meet) {
    cuda::Pack<T, pack> inputs[Height][span] = {};
    int rows[Height];
    const int first = (at.column * Stride - p.columns.pad) / Spread;
#pragma unroll
    for (int r = 0; r < Height; ++r) {
      rows[r] = p.rows.input_at(at.row, top + r);
      const T* const line = in + (at.image * p.rows.in + rows[r]) * p.columns.in * p.channels;
#pragma unroll
      for (int j = 0; j < span; ++j) {
        const int column = Width == 1 ? p.columns.input_at(at.column + j, left) : first + j;
        if (rows[r] >= 0 && is_below(column, p.columns.in)) inputs[r][j] = cuda::load<pack>(line + column * p.channels);
      }
    }
#pragma unroll
    for (int r = 0; r < Height; ++r) {
      if (rows[r] < 0) continue;
#pragma unroll
      for (int s = 0; s < Width; ++s) {
#pragma unroll
        for (int i = 0; i < run; ++i) {
          const int place = i * Stride + s;
          if (place % Spread == 0) meet(r, s, i, cuda::convert_pack<float>(inputs[r][place / Spread]));
        }
      }
    }
  }
};

__device__ __forceinline__ void add_products(Sums& sums, const Sums& a, const Sums& b, bool counts = true) {
#pragma unroll
  for (int k = 0; k < pack; ++k) {
    const float sum = sums[k] + a[k] * b[k];
    sums[k] = counts ? sum : sums[k];
  }
}

/// The forward pass and the input's gradient. Shared memory holds the slab's filters, as [tap][threadIdx.x].
template <class T, class W>
__global__ void __launch_bounds__(most_threads, W::resident)
    correlate_kernel(const T* in, const T* weight, const T* bias, T* out, const __grid_constant__ Problem p) {
  extern __shared__ Sums filters[];
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;
  const int channel = (blockIdx.x * lanes + lane) * pack;
  cuda::wait_for_earlier_kernels();

  Sums start = {};
  if (channel < p.channels) {
#pragma unroll
    for (int k = 0; k < pack; ++k) start[k] = bias != nullptr ? convert<float>(bias[channel + k]) : 0.0F;
#pragma unroll 1
    for (int tap = group; tap < p.rows.taps * p.columns.taps; tap += groups) {
      const int offset = p.first_tap + tap / p.columns.taps * p.row_step + tap % p.columns.taps * p.column_step;
      Sums values;
#pragma unroll
      for (int k = 0; k < pack; ++k) values[k] = convert<float>(weight[offset + (channel + k) * p.channel_step]);
      filters[tap * lanes + lane] = values;
    }
  }
  __syncthreads();
  if (channel >= p.channels) return;

#pragma unroll 1
  for (int index = blockIdx.y * groups + group; index < p.runs; index += gridDim.y * groups) {
    const Run at = p.run_at(index, W::run);
    Sums sums[W::run];
#pragma unroll
    for (int i = 0; i < W::run; ++i) sums[i] = start;
#pragma unroll 1
    for (int top = 0; top < p.rows.taps; top += W::height) {
#pragma unroll 1
      for (int left = 0; left < (W::width == 1 ? p.columns.taps : 1); ++left) {
        W::visit(p, in + channel, at, top, left, [&](int r, int s, int i, const Sums& inputs) {
          add_products(sums[i], inputs, filters[((top + r) * p.columns.taps + left + s) * lanes + lane]);
        });
      }
    }
    T* const to = out + p.offset_of(at) + channel;
#pragma unroll
    for (int i = 0; i < W::run; ++i) {
      if (is_below(at.column + i, p.columns.out)) cuda::store(to + i * p.channels, cuda::convert_pack<T>(sums[i]));
    }
  }
}

/// A block sums one piece of the filter (blockIdx.z) over some of the runs, and leaves that in `parts`, as
/// [blockIdx.y][tap][channel].
template <class T, class W>
__global__ void __launch_bounds__(most_threads, W::resident - 1)
    weight_grad_kernel(const T* x, const T* dy, float* parts, const __grid_constant__ Problem p) {
  constexpr int taps = W::height * W::width;
  __shared__ Sums of_thread[taps][most_threads];
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;
  const int channel = (blockIdx.x * lanes + lane) * pack;
  const int piece = blockIdx.z, across = p.columns.taps / W::width;
  const int top = piece / across * W::height, left = piece % across;
  cuda::wait_for_earlier_kernels();

  Sums sums[taps] = {};
  const int runs = channel < p.channels ? p.runs : 0;
#pragma unroll 1
  for (int index = blockIdx.y * groups + group; index < runs; index += gridDim.y * groups) {
    const Run at = p.run_at(index, W::run);
    const T* const from = dy + p.offset_of(at) + channel;
    const int length = p.columns.out - at.column;
    cuda::Pack<T, pack> gradients[W::run] = {};
#pragma unroll
    for (int i = 0; i < W::run; ++i) {
      if (i < length) gradients[i] = cuda::load<pack>(from + i * p.channels);
    }
    W::visit(p, x + channel, at, top, left, [&](int r, int s, int i, const Sums& inputs) {
      // A zero past the row's end would turn an infinite input into NaN.
      add_products(sums[r * W::width + s], inputs, cuda::convert_pack<float>(gradients[i]), i < length);
    });
  }

#pragma unroll
  for (int tap = 0; tap < taps; ++tap) of_thread[tap][group * lanes + lane] = sums[tap];
  __syncthreads();
  for (int tap = group; tap < taps; tap += groups) {
    const int r = top + tap / W::width, s = left + tap % W::width;
    if (r >= p.rows.taps || channel >= p.channels) return;
    Sums total = {};
#pragma unroll 4
    for (int each = 0; each < groups; ++each) {
      const Sums term = of_thread[tap][each * lanes + lane];
#pragma unroll
      for (int k = 0; k < pack; ++k) total[k] += term[k];
    }
    cuda::store(parts + ((int64_t{blockIdx.y} * p.rows.taps + r) * p.columns.taps + s) * p.channels + channel, total);
  }
}

}  // namespace kiln::detail::depthwise
