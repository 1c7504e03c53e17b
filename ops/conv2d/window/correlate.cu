// The forward pass and the input gradient: a product of a tile's patches with a block of filters, a chunk at a time.
// The warps divide the pixels.
//
// Shared memory holds the offsets of the packs in a patch, and then two stages, each a window and its filters.
#include "conv2d/window/stage.cuh"

namespace kiln::detail::conv::window {
namespace {

/// One of the channels that the blocks divide: an output channel in one phase. Past the last, `row` is too large.
struct Phased {
  int channel, row, column;
};

__device__ __forceinline__ Phased phased(const CorrelationTiling& t, int index) {
  const int channel = take(index, t.phase_channels), column = take(index, t.columns.phases);
  return {channel, index, column};
}

/// Lanes follow the taps or the output channels, whichever lie closer in the weight.
template <int Channels, class T>
__device__ __forceinline__ void stage_filters(Four* to, const T* weight, const CorrelationTiling& t, int first_channel,
                                              int chunk) {
  const int first = chunk * t.chunk.size * cuda::pack_size<T>;
  const auto find = [&](int index) {
    int filter = index, tap = index / Channels;
    if (t.weight.outer == 1) {
      filter %= Channels;
    } else {
      tap = take(filter, t.taps);
    }
    const int place = filter * t.filter_pitch() + tap * t.chunk.size;
    const Phased phase = phased(t, first_channel + filter);
    const int column = take(tap, t.columns.taps) * t.columns.phases.size + phase.column;
    const int row = tap * t.rows.phases.size + phase.row;
    const bool exists = phase.channel < t.out_channels && row < t.rows.filter_taps && column < t.columns.filter_taps;
    const int offset = t.first_tap + phase.channel * t.weight.outer + row * t.weight.row + column * t.weight.column;
    return Move{exists ? offset : -1, place};
  };
  stage(to, weight + first * t.weight.channel, t.weight, Channels * t.taps.size, t.chunk, t.in_channels - first, find);
}

/// A thread writes a pack of one pixel's sums at a time. Lanes follow the channels or the pixels, as the output does.
template <int Pixels, int Channels, class T>
__device__ __forceinline__ void write_sums(T* out, const float* sums, const CorrelationTiling& t, Position corner,
                                           int first_channel) {
  constexpr int pack = cuda::pack_size<T>, packs = Channels / pack;
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < Pixels * packs; item += threads) {
    const int pixel = static_cast<int>(t.out.is_packed ? item / packs : item % Pixels);
    const int first = static_cast<int>(t.out.is_packed ? item % packs : item / Pixels) * pack;
    const Output at = output_of(t, corner, pixel);
    const Phased phase = phased(t, first_channel + first);
    const int row = at.row * t.rows.phases.size + t.rows.shift - phase.row;
    const int column = at.column * t.columns.phases.size + t.columns.shift - phase.column;
    if (at.in_window == nowhere || phase.row >= t.rows.phases.size) continue;
    if (!is_below(row, t.rows.out) || !is_below(column, t.columns.out)) continue;
    const auto values = cuda::convert_pack<T>(cuda::load<pack>(sums + pixel * sum_pitch(Channels) + first));
    T* const to =
        out + (at.image * t.out.outer + phase.channel * t.out.channel + row * t.out.row + column * t.out.column);
    if (t.out.is_packed) {
      cuda::store(to, values);
      continue;
    }
#pragma unroll
    for (int i = 0; i < pack; ++i) {
      if (phase.channel + i < t.out_channels) to[i * t.out.channel] = values[i];
    }
  }
}

template <class T, int Down, int Across>
__global__ void __launch_bounds__(threads, Down* Across > 4 ? 3 : 4)
    correlate_kernel(const T* in, const T* weight, const T* bias, T* out, const __grid_constant__ CorrelationTiling t) {
  constexpr int pixels = warps * Down * side, channels = Across * side;
  int rest = static_cast<int>(blockIdx.x);
  const int first_channel = take(rest, t.channel_blocks) * channels, group = rest / t.tiles;
  const Position corner = corner_of(t, rest % t.tiles);

  // An instruction takes two packs. After an odd number of them, both operands read the zeros behind a filter.
  int* const offsets = reinterpret_cast<int*>(shared_packs());
  Four* const stages = shared_packs() + t.patch_packs() / 4 + 1;
  const int filters = t.window_pixels * t.pitch(), zeros = filters + t.patch_packs();
  for (int i = static_cast<int>(threadIdx.x); i <= t.patch_packs(); i += threads) offsets[i] = offset_in_patch(t, i);
  if (threadIdx.x < channels * std::min(t.chunks.size, 2))
    stages[threadIdx.x / channels * t.stage_packs + zeros + threadIdx.x % channels * t.filter_pitch()] = {};
  int patches[Down];
#pragma unroll
  for (int i = 0; i < Down; ++i)
    patches[i] = output_of(t, corner, (warp() * Down + i) * side + lane() % side).in_window;
  const int own_filter = filters + (lane() % 8 + lane() / side * 8) * t.filter_pitch() + lane() / 8 % 2;
  cuda::wait_for_earlier_kernels();

  // Of 16 pixels by 8 channels, a lane has two channels of two pixels.
  const int own_pixel = warp() * Down * side + lane() / 4, own_channel = lane() % 4 * 2;
  Four sums[Down][2 * Across] = {};
  const auto fill = [&](Four* to, int chunk) {
    stage_window(to, in, t, corner, group, chunk);
    stage_filters<channels>(to + filters, weight + group * t.group_step, t, first_channel, chunk);
  };
  in_two_stages(stages, t.stage_packs, t.chunks.size, fill, [&](const Four* from) {
#pragma unroll 2
    for (int pack = 0; pack < t.patch_packs(); pack += 2) {
      const int offset = offsets[pack + lane() / side];
      Fragment a[Down], b[Across];
#pragma unroll
      for (int i = 0; i < Down; ++i) a[i] = load_fragment<false>(from + std::min(patches[i] + offset, zeros));
#pragma unroll
      for (int j = 0; j < Across; ++j)
        b[j] = rounded<T>(load_fragment<false>(from + own_filter + j * side * t.filter_pitch() + pack));
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        const Fragment left = rounded<T>(a[i]);
#pragma unroll
        for (int j = 0; j < 2 * Across; ++j)
          multiply_add<T>(sums[i][j], left, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
      }
    }
  });

  float* const all_sums = reinterpret_cast<float*>(shared_packs());
#pragma unroll
  for (int j = 0; j < 2 * Across; ++j) {
    const auto bias_at = [&](int channel) {
      return bias != nullptr && channel < t.out_channels ? convert<float>(bias[group * t.out_channels + channel])
                                                         : 0.0F;
    };
    const int channel = j * 8 + own_channel;
    const float even = bias_at(first_channel + channel), odd = bias_at(first_channel + channel + 1);
#pragma unroll
    for (int i = 0; i < 2 * Down; ++i) {
      const cuda::Pack<float, 2> pair{{sums[i / 2][j][i % 2 * 2] + even, sums[i / 2][j][i % 2 * 2 + 1] + odd}};
      cuda::store(all_sums + (own_pixel + i * 8) * sum_pitch(channels) + channel, pair);
    }
  }
  __syncthreads();
  write_sums<pixels, channels>(out + group * t.out_channels * t.out.channel, all_sums, t, corner, first_channel);
}

template <class T, size_t... I>
auto kernel_for(int warp_tile, std::index_sequence<I...>) {
  return std::array{correlate_kernel<T, warp_tiles[I].pixels, warp_tiles[I].channels>...}[warp_tile];
}

__global__ void do_nothing() {}

}  // namespace

void correlate(const Call& call, const CorrelationTiling& tiling) {
  with_f32_sums(call.output().dtype(), [&]<class T>() {
    const auto kernel = kernel_for<T>(tiling.warp_tile, std::make_index_sequence<std::size(warp_tiles)>());
    cuda::launch_early(call, kernel, {narrow<unsigned>(tiling.blocks), threads, narrow<size_t>(tiling.shared_bytes)},
                       call.in<T>(0), call.in<T>(1), call.in<T>(2), call.out<T>(), tiling);
  });
}

bool is_compiled(Device device) { return compiled_for(do_nothing, device) >= 80; }

}  // namespace kiln::detail::conv::window
