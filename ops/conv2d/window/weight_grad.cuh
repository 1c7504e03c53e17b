#pragma once

#include "conv2d/common/add_parts.cuh"
#include "conv2d/window/stage.cuh"

// The weight gradient: a product of the patches, transposed, with dy. A block keeps the sums of one chunk of a few
// filters in registers, and walks through a share of the tiles. That gives one of the parts of common/add_parts.h.
//
// Shared memory holds two stages. Each has a window, a pack of ones, the tile of dy, and where each output's patch
// starts. The ones follow the last tap, and so give the bias's gradient. Where the gradient is turned, x and dy here
// stand for each other, and so do channels and filters; the ones then serve nothing.
namespace kiln::detail::conv::window {

inline constexpr int filter_eights = block_filters / 8;

template <class T>
inline constexpr int gradient_pitch = block_filters / cuda::pack_size<T> + 1;

/// A warp's sums, and how it finds their factors in a stage.
template <class T>
struct StripSums {
  static constexpr bool is_wide = std::is_same_v<T, float>;
  /// The pixels that one instruction sums over.
  static constexpr int depth = 2 * cuda::pack_size<T>;

  Four sums[warp_strips][filter_eights] = {};
  int offsets[warp_strips];
  int count;

  /// Which of a strip's packs this lane reads.
  __device__ __forceinline__ static int own_pack() { return is_wide ? lane() / 8 : lane() / 8 % 2; }

  /// 16-bit operands are transposed as they are read. No instruction does that for f32, so there a lane reads two
  /// neighbouring weights' inputs and four neighbouring filters' gradients at once, and `save` sorts that out.
  __device__ __forceinline__ void add(const Four* window, int ones, const int* patches, const Four* gradients) {
    Fragment b[2];
    int patch[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (is_wide) {
        const int pixel = lane() % 4 * 2 + i;
        patch[i] = patches[pixel];
        b[i] = rounded<T>(bit_cast<Fragment>(cuda::load<4>(gradients[pixel * gradient_pitch<T> + lane() / 4].values)));
      } else {
        patch[i] = patches[lane() % 8 + lane() / side * 8];
        b[i] = read_quarters<true>(gradients + lane() % side * gradient_pitch<T> + 2 * i + lane() / side);
      }
    }
    Fragment a[warp_strips];
#pragma unroll
    for (int s = 0; s < warp_strips; ++s) {
      if (s >= count) break;
      const auto at = [&](int i) { return window + math::min(patch[i] + offsets[s], ones); };
      if constexpr (is_wide) {
        const auto pair = [&](int i) { return cuda::load<2>(at(i)->values + lane() / 4 % 2 * 2); };
        a[s] = bit_cast<Fragment>(cuda::Pack<cuda::Pack<float, 2>, 2>{{pair(0), pair(1)}});
      } else {
        a[s] = read_quarters<true>(at(0));
      }
    }
#pragma unroll
    for (int s = 0; s < warp_strips; ++s) {
      if (s >= count) break;
      const Fragment left = rounded<T>(a[s]);
#pragma unroll
      for (int j = 0; j < filter_eights; ++j) {
        multiply_add<T>(sums[s][j], left, is_wide ? b[0][j] : b[j / 2][j % 2 * 2],
                        is_wide ? b[1][j] : b[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  /// Writes the sums of `strips` strips as [weight][filter], with `strip_step` floats from one to the next.
  __device__ __forceinline__ void save(float* to, int strips, int strip_step) const {
#pragma unroll
    for (int s = 0; s < warp_strips; ++s) {
      if (s >= strips) break;
#pragma unroll
      for (int i = 0; i < 4 * filter_eights; ++i) {
        const int j = i / 4, half = i / 2 % 2, column = lane() % 4 * 2 + i % 2;
        const int weight = is_wide ? lane() / 4 * 2 + half : lane() / 4 + 8 * half;
        const int filter = is_wide ? column * filter_eights + j : j * 8 + column;
        to[s * strip_step + weight * sum_pitch(block_filters) + filter] = sums[s][j][i % 4];
      }
    }
  }
};

/// One sum of a turned gradient, by the definition. The matrix units also multiply x by the zeros round dy, which makes
/// NaN of a pixel that is not finite, even under a tap that never meets it.
template <class T>
__device__ __forceinline__ float sum_plainly(const WeightGradTiling& t, const T* window, const T* other, int part,
                                             int tap) {
  const int down = tap / t.columns.filter_taps * t.rows.dilation,
            across = tap % t.columns.filter_taps * t.columns.dilation;
  float sum = 0;
#pragma unroll 1
  for (int tile = part; tile < t.tiles; tile += t.parts) {
#pragma unroll 1
    for (int pixel = 0; pixel < t.tile_pixels; ++pixel) {
      const Output at = output_of(t, corner_of(t, tile), pixel);
      const int row = t.rows.origin + at.row + down, column = t.columns.origin + at.column + across;
      if (at.in_window == nowhere || !is_below(row, t.rows.in) || !is_below(column, t.columns.in)) continue;
      sum += convert<float>(window[at.image * t.in.outer + row * t.in.row + column * t.in.column]) *
             convert<float>(other[at.image * t.out.outer + at.row * t.out.row + at.column * t.out.column]);
    }
  }
  return sum;
}

template <class T>
__device__ __forceinline__ void sum_part(const WeightGradTiling& t, const Addresses& addresses) {
  const T* const x = static_cast<const T*>(t.is_turned ? addresses.factors : addresses.in);
  const T* const dy = static_cast<const T*>(t.is_turned ? addresses.in : addresses.factors);
  float* const parts = static_cast<float*>(addresses.third);
  constexpr int pack = cuda::pack_size<T>, strip_packs = side / pack, strip_floats = side * sum_pitch(block_filters);
  int part = static_cast<int>(blockIdx.x);
  const int first_filter = take(part, t.filter_blocks) * block_filters;
  const int first_pack = take(part, t.strip_blocks) * t.strips * strip_packs;
  const int chunk = take(part, t.chunks), group = take(part, t.group_blocks);
  const int first_strip = warp() % t.strip_warps, share = warp() / t.strip_warps, shares = warps / t.strip_warps;

  StripSums<T> own;
  own.count = (t.strips + t.strip_warps - 1) / t.strip_warps;
#pragma unroll
  for (int s = 0; s < warp_strips; ++s)
    own.offsets[s] = offset_in_patch(t, first_pack + (first_strip + s * t.strip_warps) * strip_packs + own.own_pack());
  const int ones = t.window_pixels * t.pitch(), gradients = ones + 1;
  const int patches = gradients + t.tile_pixels * gradient_pitch<T>;
  if (threadIdx.x < 2 * pack)
    reinterpret_cast<T*>(shared_packs() + threadIdx.x / pack * t.stage_packs + ones)[threadIdx.x % pack] =
        convert<T>(1.0F);
  cuda::wait_for_earlier_kernels();

  const auto fill = [&](Four* to, int step) {
    const Position corner = corner_of(t, part + step * t.parts);
    stage_window(to, x, t, corner, group, chunk);
    stage(to + gradients, dy + (group * t.out_channels + first_filter) * t.out.channel, t.out, t.tile_pixels,
          t.filter_packs, t.out_channels - first_filter, [&](int pixel) {
            const Output at = output_of(t, corner, pixel);
            reinterpret_cast<int*>(to + patches)[pixel] = at.in_window;
            const int offset = at.image * t.out.outer + at.row * t.out.row + at.column * t.out.column;
            return Move{at.in_window == nowhere ? -1 : offset, pixel * gradient_pitch<T>};
          });
  };
  in_two_stages(shared_packs(), t.stage_packs, (t.tiles - part + t.parts - 1) / t.parts, fill, [&](const Four* from) {
#pragma unroll(has_constant_tiling ? 2 : 1)
    for (int pixel = share * own.depth; pixel < t.tile_pixels; pixel += shares * own.depth) {
      own.add(from, ones, reinterpret_cast<const int*>(from + patches) + pixel,
              from + gradients + pixel * gradient_pitch<T>);
    }
  });

  float* const sums = reinterpret_cast<float*>(shared_packs());
  own.save(sums + (share * t.strips + first_strip) * strip_floats,
           (t.strips - first_strip + t.strip_warps - 1) / t.strip_warps, t.strip_warps * strip_floats);
  __syncthreads();
  const int taps = t.taps.size * t.fold.taps, own_filters = t.is_turned ? t.fold.channels.size : t.out_channels;
  const int all_filters = t.groups * own_filters,
            patch_size = (t.is_turned ? t.out_channels : t.fold.channels.size) * taps;
  const int four = static_cast<int>(threadIdx.x) % (block_filters / 4) * 4, filter = first_filter + four;
  float* const first = parts + int64_t{part} * (patch_size + 1) * all_filters + group * own_filters;
#pragma unroll 2
  for (int weight = static_cast<int>(threadIdx.x) / (block_filters / 4); weight < t.strips * side;
       weight += threads / (block_filters / 4)) {
    int tap = first_pack + weight / pack;
    const int within = take(tap, t.chunk) * pack + weight % pack, channel = chunk * t.chunk.size * pack + within;
    const bool is_bias = tap == t.taps.size && channel == 0 && !t.is_turned;
    if (filter >= t.out_channels || !(is_bias || (tap < t.taps.size && channel < t.in_channels))) continue;
    Four total{};
    for (int i = 0; i < shares; ++i) {
      const Four terms = cuda::load<4>(sums + i * t.strips * strip_floats + weight * sum_pitch(block_filters) + four);
#pragma unroll
      for (int j = 0; j < 4; ++j) total[j] += terms[j];
    }
    int column = channel;
    const int unfolded = take(column, t.fold.channels);
    tap = tap * t.fold.taps + column;
    float* const to = t.is_turned ? first + ((filter + 1) * taps - 1 - tap) * all_filters + unfolded
                                  : first + (is_bias ? patch_size : unfolded * taps + tap) * all_filters + filter;
    if (t.out_channels % 4 == 0 && !t.is_turned) {
      cuda::store(to, total);
      continue;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (filter + i >= t.out_channels) break;
      if (t.is_turned && math::is_nan(total[i])) {
        total[i] = sum_plainly(t, x + (group * own_filters + unfolded) * t.in.channel,
                               dy + (group * t.out_channels + filter + i) * t.out.channel, part, tap);
      }
      to[t.is_turned ? i * taps * all_filters : i] = total[i];
    }
  }
}

template <class T, int... Words, class Store>
__device__ __forceinline__ void sum_part_constant(const Addresses& addresses, const Store& /*unused*/) {
  sum_part<T>(from_words<WeightGradTiling, Words...>(), addresses);
}

}  // namespace kiln::detail::conv::window
