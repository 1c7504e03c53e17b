#pragma once

#include "conv2d/common/cells.cuh"
#include "kiln/detail/early_launch.cuh"

// The forward pass of few_channels.cu, and what its weight gradient shares.
namespace kiln::detail::conv::few_channels {

inline constexpr int threads = 128;
inline constexpr int tile = threads;  // pixels
inline constexpr int max_taps = 36;   // over all input channels
inline constexpr int max_channels = 256;

struct Tap {
  int row, column;  // from the patch's corner
  int in_x, in_weight;
};

struct Problem {
  const void *x, *weight, *bias;  // the last two only in the forward pass
  int taps, channels, pixels, tiles;
  int in_height, in_width, stride_height, stride_width, pad_top, pad_left;
  int image_step, row_step, column_step;  // in x
  int filter_step;                        // in the weight
  Grid outputs;
  cuda::Divider by_channels, by_lanes;
  int lanes;  // the threads that share a pixel
  Tap tap[max_taps];
};

/// Fills this thread's column of the tile that starts at pixel `first`. Past the last pixel it is zeros.
template <class T>
__device__ __forceinline__ void gather_patches(const Problem& p, int first, float* patches) {
  const T* const x = static_cast<const T*>(p.x);
  const int thread = static_cast<int>(threadIdx.x);
  const bool exists = first + thread < p.pixels;
  const auto [image, row, column] = p.outputs(static_cast<uint32_t>(exists ? first + thread : 0));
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
      const bool inside = exists && is_below(top + tap.row, p.in_height) && is_below(left + tap.column, p.in_width);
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
template <class T, class Store>
__device__ __forceinline__ void forward(const Problem& p, const Store& store) {
  const T *const weight = static_cast<const T*>(p.weight), *const bias = static_cast<const T*>(p.bias);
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
    gather_patches<T>(p, index * tile, shared);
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
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const unsigned place = static_cast<unsigned>(first + i) * p.channels + lane * pack;
        const int count = first + i < p.pixels ? pack : 0;
        store.finish(place, count, cuda::convert_pack<T>(sums[i]), store.template fetch<pack>(place, count));
      }
    }
    __syncthreads();
  }
}

}  // namespace kiln::detail::conv::few_channels
