#pragma once

#include "conv2d/window/stage.cuh"

// The forward pass and the input gradient: a product of a tile's patches with a block of filters, a chunk at a time.
// The warps divide the pixels.
//
// Shared memory holds the offsets of the packs in a patch, and then two stages, each a window and its filters.
namespace kiln::detail::conv::window {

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
  const auto find = [&](int index) {
    int filter = index, tap = index / Channels;
    if (t.weight.outer == 1 && !t.is_folded()) {
      filter %= Channels;
    } else {
      tap = take(filter, t.taps);
    }
    const int place = filter * t.filter_pitch() + tap * t.chunk.size;
    const Phased phase = phased(t, first_channel + filter);
    const int column = take(tap, t.columns.taps) * t.columns.phases.size + phase.column;
    const int row = tap * t.rows.phases.size + phase.row;
    const bool exists = phase.channel < t.out_channels && row < t.rows.filter_taps && column < t.columns.filter_taps;
    return Move{exists ? t.first_tap + phase.channel * t.weight.outer + row * t.weight.row : -1, place, column};
  };
  const int count = Channels * t.taps.size, first = chunk * t.chunk.size * cuda::pack_size<T>;
  if (t.is_folded())
    return stage_folded(to, weight, t.weight, count, t, chunk, t.columns.phases.size, t.columns.filter_taps, find);
  stage(to, weight + first * t.weight.channel, t.weight, count, t.chunk, t.in_channels - first, [&](int index) {
    const Move move = find(index);
    return Move{move.from < 0 ? -1 : move.from + move.column * t.weight.column, move.to};
  });
}

/// Where the first of a pack of sums goes, and how many of them exist.
struct Target {
  unsigned place;
  int count;
};

__device__ __forceinline__ Target target_of(const CorrelationTiling& t, Position corner, int group, int pixel,
                                            int channel) {
  const Output at = output_of(t, corner, pixel);
  const Phased phase = phased(t, channel);
  const int row = at.row * t.rows.phases.size + t.rows.shift - phase.row;
  const int column = at.column * t.columns.phases.size + t.columns.shift - phase.column;
  if (at.in_window == nowhere || phase.row >= t.rows.phases.size) return {};
  if (!is_below(row, t.rows.out) || !is_below(column, t.columns.out)) return {};
  const int first = group * t.out_channels + phase.channel;
  const int place = at.image * t.out.outer + first * t.out.channel + row * t.out.row + column * t.out.column;
  return {static_cast<unsigned>(place), t.out_channels - phase.channel};
}

/// A thread takes packs of a pixel's sums, and stores them `Width` at a time: whole, with neighbouring lanes on
/// neighbouring channels, or singly, with them on neighbouring pixels. The epilogue's loads for several go together.
template <class T, int Pixels, int Channels, int Width, class Store>
__device__ __forceinline__ void write_sums(const Store& store, const float* sums, const CorrelationTiling& t,
                                           Position corner, int group, int first_channel) {
  constexpr int pack = cuda::pack_size<T>, packs = Channels / pack, pieces = pack / Width;
  constexpr int turns = Pixels * packs / threads, together = Width == 1 ? 1 : turns < 4 ? turns : 4;
#pragma unroll 1
  for (int turn = 0; turn < turns; turn += together) {
    Target targets[together] = {};
    cuda::Pack<T, pack> values[together];
    decltype(store.template fetch<Width>(0, 0)) fetched[together][pieces];
    const auto place_of = [&](int i, int piece) { return targets[i].place + piece * t.out.channel; };
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const unsigned item = (turn + i) * threads + threadIdx.x;
      const int pixel = static_cast<int>(Width > 1 ? item / packs : item % Pixels);
      const int first = static_cast<int>(Width > 1 ? item % packs : item / Pixels) * pack;
      targets[i] = target_of(t, corner, group, pixel, first_channel + first);
      values[i] = cuda::convert_pack<T>(cuda::load<pack>(sums + pixel * sum_pitch(Channels) + first));
#pragma unroll
      for (int j = 0; j < pieces; ++j)
        fetched[i][j] = store.template fetch<Width>(place_of(i, j), targets[i].count - j);
    }
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const auto split = bit_cast<cuda::Pack<cuda::Pack<T, Width>, pieces>>(values[i]);
#pragma unroll
      for (int j = 0; j < pieces; ++j) store.finish(place_of(i, j), targets[i].count - j, split[j], fetched[i][j]);
    }
  }
}

/// The same with a lane for each channel, where neighbouring channels or phases lie side by side, but in no whole
/// packs. Each lane finds one of its warp's pixels, and tells the others.
template <class T, int Pixels, int Channels, class Store>
__device__ __forceinline__ void write_by_channel(const Store& store, const float* sums, const CorrelationTiling& t,
                                                 Position corner, int group, int first_channel) {
  constexpr int across = Channels < warp_size ? Channels : warp_size, down = warp_size / across;
  constexpr int found_at_once = Pixels < threads ? Pixels / warps : warp_size, together = 4;
#pragma unroll 1
  for (int first = warp() * found_at_once; first < Pixels; first += threads) {
    const Output at = output_of(t, corner, first + lane() % found_at_once);
    const int own_row = at.in_window == nowhere ? -1 : at.row * t.rows.phases.size + t.rows.shift;
    const int own_column = at.column * t.columns.phases.size + t.columns.shift;
    const int own_place = at.image * t.out.outer + own_row * t.out.row + own_column * t.out.column;
#pragma unroll 1
    for (int channel = lane() % across; channel < Channels; channel += across) {
      const Phased phase = phased(t, first_channel + channel);
      const int rows = phase.row < t.rows.phases.size ? t.rows.out : 0;
      const int offset = (group * t.out_channels + phase.channel) * t.out.channel - phase.row * t.out.row -
                         phase.column * t.out.column;
#pragma unroll 1
      for (int pixel = lane() / across; pixel < found_at_once; pixel += together * down) {
        Target targets[together];
        decltype(store.template fetch<1>(0, 0)) fetched[together];
#pragma unroll
        for (int i = 0; i < together; ++i) {
          const auto found = [&](int own) { return __shfl_sync(~0U, own, pixel + i * down); };
          const int row = found(own_row) - phase.row, column = found(own_column) - phase.column;
          targets[i] = {static_cast<unsigned>(found(own_place) + offset),
                        is_below(row, rows) && is_below(column, t.columns.out)};
          fetched[i] = store.template fetch<1>(targets[i].place, targets[i].count);
        }
#pragma unroll
        for (int i = 0; i < together; ++i) {
          const float sum = sums[(first + pixel + i * down) * sum_pitch(Channels) + channel];
          store.finish(targets[i].place, targets[i].count, cuda::Pack<T, 1>{{convert<T>(sum)}}, fetched[i]);
        }
      }
    }
  }
}

/// Adds up the sums of each of the filter's columns, which lie a tap further on each.
template <class T, int Pixels, int Channels, class Store>
__device__ __forceinline__ void write_shifted(const Store& store, const float* sums, const CorrelationTiling& t,
                                              Position corner, int group) {
#pragma unroll 1
  for (int item = static_cast<int>(threadIdx.x); item < Pixels * t.out_channels; item += threads) {
    const int pixel = item % Pixels, channel = item / Pixels;
    const Output at = output_of(t, corner, pixel);
    if (at.in_window == nowhere || at.column >= math::min(corner.column + t.columns.step, t.columns.out)) continue;
    const unsigned place = at.image * t.out.outer + (group * t.out_channels + channel) * t.out.channel +
                           at.row * t.out.row + at.column * t.out.column;
    const auto fetched = store.template fetch<1>(place, 1);
    float sum = 0;
    for (int tap = 0; tap < t.columns.filter_taps; ++tap)
      sum += sums[(pixel + tap * t.columns.dilation) * sum_pitch(Channels) + tap * t.out_channels + channel];
    store.finish(place, 1, cuda::Pack<T, 1>{{convert<T>(sum)}}, fetched);
  }
}

/// `Width` is that of the stores, or 0 for one kernel that serves both layouts.
template <class T, int Down, int Across, int Width, class Store, class... Load>
__device__ __forceinline__ void correlate_tile(const CorrelationTiling& t, const Addresses& addresses,
                                               const Store& store, const Load&... load) {
  const T *const in = static_cast<const T*>(addresses.in), *const weight = static_cast<const T*>(addresses.factors);
  const T* const bias = static_cast<const T*>(addresses.third);
  constexpr int pixels = warps * Down * side, channels = Across * side;
  int rest = static_cast<int>(blockIdx.x);
  const int first_channel = take(rest, t.channel_blocks) * channels, group = rest / t.tiles;
  const Position corner = corner_of(t, rest % t.tiles);

  // An instruction takes two packs. After an odd number of them, both operands read the zeros behind a filter.
  int* const offsets = reinterpret_cast<int*>(shared_packs());
  Four* const stages = shared_packs() + t.patch_packs() / 4 + 1;
  const int filters = t.window_pixels * t.pitch(), zeros = filters + t.patch_packs();
  for (int i = static_cast<int>(threadIdx.x); !has_constant_tiling && i <= t.patch_packs(); i += threads)
    offsets[i] = offset_in_patch(t, i);
  if (threadIdx.x < channels * math::min(t.chunks.size, 2))
    stages[threadIdx.x / channels * t.stage_packs + zeros + threadIdx.x % channels * t.filter_pitch()] = {};
  int patches[Down];
#pragma unroll
  for (int i = 0; i < Down; ++i) {
    const int patch = output_of(t, corner, (warp() * Down + i) * side + lane() % side).in_window;
    patches[i] = patch == nowhere ? 0 : patch;
  }
  const int own_filter = filters + (lane() % 8 + lane() / side * 8) * t.filter_pitch() + lane() / 8 % 2;
  cuda::wait_for_earlier_kernels();

  // Of 16 pixels by 8 channels, a lane has two channels of two pixels.
  const int own_pixel = warp() * Down * side + lane() / 4, own_channel = lane() % 4 * 2;
  Four sums[Down][2 * Across] = {};
  const auto fill = [&](Four* to, int chunk) {
    if constexpr (sizeof...(Load) == 0) stage_window(to, in, t, corner, group, chunk);
    stage_filters<channels>(to + filters, weight + group * t.group_step, t, first_channel, chunk);
    (compute_window<T>(to, load, t, corner, group, chunk, first_channel == 0), ...);
  };
  in_two_stages<sizeof...(Load) != 0>(stages, t.stage_packs, t.chunks.size, fill, [&](const Four* from) {
#pragma unroll(has_constant_tiling ? 25 : 2)
    for (int pack = 0; pack < t.patch_packs(); pack += 2) {
      const int first = offset_in_patch(t, pack), half = lane() / side;
      const int offset =
          has_constant_tiling ? first + half * (offset_in_patch(t, pack + 1) - first) : offsets[pack + half];
      const int limit = has_constant_tiling && pack + 1 < t.patch_packs() ? INT32_MAX : zeros;
      Fragment a[Down], b[Across];
#pragma unroll
      for (int i = 0; i < Down; ++i) a[i] = read_quarters<false>(from + math::min(patches[i] + offset, limit));
#pragma unroll
      for (int j = 0; j < Across; ++j)
        b[j] = rounded<T>(read_quarters<false>(from + own_filter + j * side * t.filter_pitch() + pack));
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
  if constexpr (Width != 1) {
    if (Width > 1 || t.out.is_packed)
      return write_sums<T, pixels, channels, cuda::pack_size<T>>(store, all_sums, t, corner, group, first_channel);
  }
  if constexpr (Width <= 1) {
    if (t.shifts_sums) return write_shifted<T, pixels, channels>(store, all_sums, t, corner, group);
    if (t.stores_by_channel)
      return write_by_channel<T, pixels, channels>(store, all_sums, t, corner, group, first_channel);
    write_sums<T, pixels, channels, 1>(store, all_sums, t, corner, group, first_channel);
  }
}

template <class T, int Down, int Across, int Width, int... Words, class Store, class... Load>
__device__ __forceinline__ void correlate_constant(const Addresses& addresses, const Store& store,
                                                   const Load&... load) {
  correlate_tile<T, Down, Across, Width>(from_words<CorrelationTiling, Words...>(), addresses, store, load...);
}

}  // namespace kiln::detail::conv::window
