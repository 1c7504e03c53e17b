#pragma once

#include "kiln/detail/early_launch.cuh"

// The first layer of a network: a few input channels, and many output channels that lie channels-last. Its time goes
// in writing y or reading dy, which here move once, in packs of neighbouring channels.
//
// A block takes tiles of consecutive output pixels, counted through the whole batch. It gathers the few values under
// each pixel into shared memory as [tap][pixel], in f32. That hides strides, padding and dilation from the arithmetic.
namespace kiln::detail::few_channels {

inline constexpr int threads = 128;
inline constexpr int tile = threads;  // pixels
inline constexpr int max_taps = 36;   // over all input channels
inline constexpr int max_channels = 256;

struct Tap {
  int row, column;  // from the patch's corner
  int in_x, in_weight;
};

struct Problem {
  int taps, channels, pixels, tiles;
  int in_height, in_width, stride_height, stride_width, pad_top, pad_left;
  int image_step, row_step, column_step;  // in x
  int filter_step;                        // in the weight
  cuda::Divider by_width, by_height, by_channels, by_lanes;
  int lanes;  // the threads that share a pixel
  Tap tap[max_taps];
};

/// Fills this thread's column of the tile that starts at pixel `first`. Past the last pixel it is zeros.
template <class T>
__device__ __forceinline__ void gather_patches(const Problem& p, const T* x, int first, float* patches) {
  const int thread = static_cast<int>(threadIdx.x);
  const bool exists = first + thread < p.pixels;
  const auto [line, column] = p.by_width(static_cast<uint32_t>(exists ? first + thread : 0));
  const auto [image, row] = p.by_height(line);
  const int top = static_cast<int>(row) * p.stride_height - p.pad_top;
  const int left = static_cast<int>(column) * p.stride_width - p.pad_left;
  const int corner = static_cast<int>(image) * p.image_step + top * p.row_step + left * p.column_step;

  constexpr int together = 9;  // loads in flight
  static_assert(max_taps % together == 0);
  for (int start = 0; start < p.taps; start += together) {
    T values[together];
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const Tap& tap = p.tap[start + i];
      const bool inside = exists && static_cast<unsigned>(top + tap.row) < static_cast<unsigned>(p.in_height) &&
                          static_cast<unsigned>(left + tap.column) < static_cast<unsigned>(p.in_width);
      values[i] = inside ? x[corner + tap.in_x] : T{};
    }
#pragma unroll
    for (int i = 0; i < together; ++i) {
      if (start + i < p.taps) patches[(start + i) * tile + thread] = convert<float>(values[i]);
    }
  }
}

/// A thread sums 8 pixels of one 16-byte pack of channels. Shared memory holds the patches, and then the weight as
/// [tap][channel] with the bias as a last tap, in the order in which neighbouring threads read neighbouring fours.
template <class T>
__global__ void __launch_bounds__(threads) forward_kernel(const T* x, const T* weight, const T* bias, T* y,
                                                          bool applies_relu, const __grid_constant__ Problem p) {
  constexpr int pack = cuda::pack_size<T>, run = 8;
  extern __shared__ __align__(16) float shared[];
  float* const filters = shared + p.taps * tile;
  cuda::wait_for_earlier_kernels();

#pragma unroll 3
  for (uint32_t i = threadIdx.x; i < (p.taps + 1) * p.channels; i += threads) {
    const auto [tap, channel] = p.by_channels(i);
    const T* const from = tap < p.taps ? weight + channel * p.filter_step + p.tap[tap].in_weight
                                       : (bias != nullptr ? bias + channel : nullptr);
    const int place = (channel % pack / 4 * p.lanes + channel / pack) * 4 + channel % 4;
    filters[tap * p.channels + place] = from != nullptr ? convert<float>(*from) : 0.0F;
  }
  const auto filters_at = [&](int tap, int lane) {
    cuda::Pack<cuda::Pack<float, 4>, pack / 4> fours;
#pragma unroll
    for (int i = 0; i < pack / 4; ++i) fours[i] = cuda::load<4>(filters + tap * p.channels + (i * p.lanes + lane) * 4);
    return bit_cast<cuda::Pack<float, pack>>(fours);
  };

  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    gather_patches(p, x, index * tile, shared);
    __syncthreads();
    for (uint32_t item = threadIdx.x; item < p.lanes * (tile / run); item += threads) {
      const auto [group, lane] = p.by_lanes(item);
      cuda::Pack<float, pack> sums[run];
#pragma unroll
      for (int i = 0; i < run; ++i) sums[i] = filters_at(p.taps, lane);
#pragma unroll 3
      for (int tap = 0; tap < p.taps; ++tap) {
        const auto values = cuda::load<run>(shared + tap * tile + group * run);
        const auto factors = filters_at(tap, lane);
#pragma unroll
        for (int i = 0; i < run; ++i) {
#pragma unroll
          for (int k = 0; k < pack; ++k) sums[i][k] += values[i] * factors[k];
        }
      }
      const int first = index * tile + group * run;
      T* const to = y + int64_t{first} * p.channels + lane * pack;
#pragma unroll
      for (int i = 0; i < run; ++i) {
        if (applies_relu) {
#pragma unroll
          for (int k = 0; k < pack; ++k) sums[i][k] = sums[i][k] < 0 ? 0.0F : sums[i][k];
        }
        if (first + i < p.pixels) cuda::store(to + i * p.channels, cuda::convert_pack<T>(sums[i]));
      }
    }
    __syncthreads();
  }
}

/// Four channels of four pixels of dy, cleared where `y`, if it is given, is not positive. Past the end, zeros.
template <class T>
__device__ __forceinline__ cuda::Pack<cuda::Pack<T, 4>, 4> load_gradients(const Problem& p, const T* dy, const T* y,
                                                                          int first, int lane) {
  const int64_t at = int64_t{first} * p.channels + lane * 4;
  const auto load = [&](const T* from) {
    cuda::Pack<cuda::Pack<T, 4>, 4> packs = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < p.pixels) packs[i] = cuda::load<4>(from + at + i * p.channels);
    }
    return packs;
  };
  auto gradients = load(dy);
  if (y != nullptr) {
    const auto outputs = load(y);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (convert<float>(outputs[i / 4][i % 4]) <= 0) gradients[i / 4][i % 4] = T{};
    }
  }
  return gradients;
}

/// How many rows of sums a block adds up at a time.
inline constexpr int rows_together = 7;

/// How many blocks the registers of a multiprocessor hold.
constexpr int resident_blocks(int rows) { return rows <= 10 ? 4 : rows <= 28 ? 3 : 2; }

constexpr size_t weight_grad_shared_bytes(int rows) { return std::max(rows * tile, rows_together * threads * 4) * 4; }

/// A thread keeps the sums of four channels for every tap, and for a further tap of ones, which gives the bias's
/// gradient: `Rows` is more than `taps`. Each block leaves its sums in `parts`, as [block][tap][channel].
template <class T, int Rows>
__global__ void __launch_bounds__(threads, resident_blocks(Rows))
    weight_grad_kernel(const T* x, const T* dy, const T* y, float* parts, const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) float shared[];
  const int thread = static_cast<int>(threadIdx.x), groups = threads / p.lanes;
  const int group = thread / p.lanes, lane = thread % p.lanes;
  const int start = group < groups ? group * 4 : tile;  // threads past the last whole group only gather
  for (int row = p.taps; row < Rows; ++row) shared[row * tile + thread] = 1;
  cuda::wait_for_earlier_kernels();

  cuda::Pack<float, 4> sums[Rows] = {};
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    auto next = load_gradients(p, dy, y, index * tile + start, lane);
    gather_patches(p, x, index * tile, shared);
    __syncthreads();
    for (int pixel = start; pixel < tile; pixel += groups * 4) {
      cuda::Pack<float, 4> gradients[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) gradients[i] = cuda::convert_pack<float>(next[i]);
      if (pixel + groups * 4 < tile) next = load_gradients(p, dy, y, index * tile + pixel + groups * 4, lane);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const auto values = cuda::load<4>(shared + row * tile + pixel);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[row][i % 4] += values[i / 4] * gradients[i / 4][i % 4];
      }
    }
    __syncthreads();
  }

  float* const part = parts + int64_t{blockIdx.x} * (p.taps + 1) * p.channels;
#pragma unroll
  for (int first = 0; first < Rows; first += rows_together) {
#pragma unroll
    for (int i = 0; i < rows_together; ++i) {
      if (first + i < Rows) cuda::store(shared + (i * threads + thread) * 4, sums[first + i]);
    }
    __syncthreads();
    for (int i = thread; i < min(rows_together, p.taps + 1 - first) * p.channels; i += threads) {
      const auto [row, channel] = p.by_channels(static_cast<uint32_t>(i));
      float total = 0;
      for (int each = 0; each < groups; ++each) total += shared[row * threads * 4 + each * p.channels + channel];
      part[first * p.channels + i] = total;
    }
    __syncthreads();
  }
}

}  // namespace kiln::detail::few_channels
