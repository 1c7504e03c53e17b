#pragma once

#include "conv2d/common/cells.cuh"
#include "conv2d/window/tiling.cuh"
#include "copy/async_copy.cuh"
#include "kiln/detail/early_launch.cuh"
#include "kiln/kernel/math.h"
#include "matmul/gpu/matrix_units.cuh"

namespace kiln::detail::conv::window {

using product::Fragment;
using product::read_quarters;
/// A pack of 16 bytes.
using Four = cuda::Pack<float, 4>;

/// An offset into a window that lies beyond it, even when two are added. Addresses are cut off at a pack of constants
/// behind the window, so what does not exist reads that pack, with no branch.
inline constexpr int nowhere = 1 << 28;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / warp_size); }

__device__ __forceinline__ Four* shared_packs() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<Four*>(shared_words);
}

template <class Tiling, int... Words>
__device__ __forceinline__ Tiling from_words() {
  struct {
    int words[sizeof...(Words)];
  } const all{{Words...}};
  return bit_cast<Tiling>(all);
}

/// Divides `number` by the extent, and gives the remainder.
__device__ __forceinline__ int take(int& number, const Extent& extent) {
  const auto whole = static_cast<uint32_t>(number);
  number = static_cast<int>((static_cast<uint32_t>(uint64_t{whole} * extent.multiplier >> 32) + whole) >> extent.shift);
  return static_cast<int>(whole) - number * extent.size;
}

struct Position {
  int image, row, column;
};

__device__ __forceinline__ Position corner_of(const Tiling& t, int tile) {
  const int column = take(tile, t.columns.tiles), row = take(tile, t.rows.tiles);
  return {tile * t.tile_images, row * t.rows.step, column * t.columns.step};
}

/// One of a tile's outputs, with the offset of its first tap in the window. That is `nowhere` if it does not exist.
struct Output : Position {
  int in_window;
};

__device__ __forceinline__ Output output_of(const Tiling& t, Position corner, int pixel) {
  const int column = take(pixel, t.columns.tile), row = take(pixel, t.rows.tile), image = pixel;
  const Position at{corner.image + image, corner.row + row, corner.column + column};
  const bool exists =
      image < t.tile_images && at.image < t.batch && at.row < t.rows.positions && at.column < t.columns.positions;
  return {at, exists ? ((image * t.rows.slots.size + row) * t.columns.slots.size + column) * t.pitch() : nowhere};
}

/// From an output's first tap to one of the packs under it, which are numbered by tap and then by channel.
__device__ __forceinline__ int offset_in_patch(const Tiling& t, int index) {
  if (index >= t.patch_packs()) return nowhere;
  const int pack = take(index, t.chunk), column = take(index, t.columns.taps);
  return (t.rows.slot_of_tap(index) * t.columns.slots.size + t.columns.slot_of_tap(column)) * t.pitch() + pack;
}

/// Where a pixel lies in a tensor, or -1 if it is zeros, and the pack of shared memory that it goes to.
/// A folded pixel also needs its first column, which may lie outside: `from` is then the offset of its row.
struct Move {
  int from, to, column = 0;
};

/// Reads `packs` packs of one pixel, whose channels lie `step` apart. Only 32-bit values can be copied asynchronously.
template <class T>
__device__ __forceinline__ void gather_pixel(Four* to, const T* from, int step, int channels, int packs) {
  constexpr int pack = cuda::pack_size<T>, in_flight = 4;
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll(has_constant_tiling ? 32 : 4)
    for (int i = 0; i < packs * pack; ++i)
      copy_async<1>(reinterpret_cast<float*>(to) + i, from + i * step, i < channels);
  } else {
#pragma unroll 1
    for (int first = 0; first < packs; first += in_flight) {
      cuda::Pack<uint16_t, pack> values[in_flight] = {};
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (first + i >= packs) break;
#pragma unroll
        for (int j = 0; j < pack; ++j) {
          const int channel = (first + i) * pack + j;
          if (channel < channels) values[i][j] = reinterpret_cast<const uint16_t*>(from)[channel * step];
        }
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (first + i < packs) cuda::store(reinterpret_cast<uint16_t*>(to + first + i), values[i]);
      }
    }
  }
}

/// Has the block start to copy `packs` packs of each of `count` pixels, with zeros after the first `channels`. A lane
/// finds a pixel. Then neighbouring lanes read neighbouring packs, or else the same channel of neighbouring pixels.
template <class T, class Find>
__device__ __forceinline__ void stage(Four* to, const T* from, const Steps& steps, int count, const Extent& packs,
                                      int channels, const Find& find) {
  constexpr int pack = cuda::pack_size<T>;
  // Warps that would have no pixel share out the packs of the others.
  const int halvings = steps.is_packed || count > threads / 2 ? 0 : count > threads / 4 ? 1 : 2;
  const int each = (packs.size + (1 << halvings) - 1) >> halvings, own = (warp() & ((1 << halvings) - 1)) * each;
#pragma unroll 1
  for (int first = (warp() >> halvings) * warp_size; first < count; first += threads) {
    const bool has_pixel = first + lane() < count;
    const Move move = has_pixel ? find(first + lane()) : Move{-1, 0};
    if (!steps.is_packed) {
      if (!has_pixel) continue;
      gather_pixel(to + move.to + own, from + move.from + own * pack * steps.channel, steps.channel,
                   move.from < 0 ? 0 : channels - own * pack, math::min(each, packs.size - own));
      continue;
    }
#pragma unroll(has_constant_tiling ? 16 : 2)
    for (int i = 0; i < packs.size; ++i) {
      int finder = i * warp_size + lane();
      const int index = take(finder, packs);
      const int source = __shfl_sync(~0U, move.from, finder), target = __shfl_sync(~0U, move.to, finder);
      if (first + finder < count) {
        copy_async<4>(reinterpret_cast<float*>(to + target + index),
                      reinterpret_cast<const float*>(from + source + index * pack),
                      source >= 0 && index * pack < channels);
      }
    }
  }
}

/// The same for one chunk of folded pixels, whose taps lie `spacing` columns apart in rows of `width`. A thread keeps
/// to one pack of them, so that it finds that pack's taps and channels only once.
template <class T, class Find>
__device__ __forceinline__ void stage_folded(Four* to, const T* from, const Steps& steps, int count, const Tiling& t,
                                             int chunk, int spacing, int width, const Find& find) {
  constexpr int pack = cuda::pack_size<T>, in_flight = std::is_same_v<T, float> ? 1 : 2;
  int first = static_cast<int>(threadIdx.x), together = threads;
  const int own = take(first, t.chunk);
  take(together, t.chunk);
  int reaches[pack], offsets[pack];
#pragma unroll
  for (int j = 0; j < pack; ++j) {
    int tap = (chunk * t.chunk.size + own) * pack + j;
    const int channel = take(tap, t.fold.channels);
    reaches[j] = tap < t.fold.taps ? tap * spacing : 4 * nowhere;
    offsets[j] = channel * steps.channel + tap * spacing * steps.column;
  }
#pragma unroll 1
  for (first = first < together ? first : count; first < count; first += in_flight * together) {
    cuda::Pack<uint16_t, 8> values[in_flight] = {};
    Four* targets[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const Move move = find(math::min(first + i * together, count - 1));
      const int source = move.from + move.column * steps.column;
      targets[i] = to + move.to + own;
#pragma unroll
      for (int j = 0; j < pack; ++j) {
        const bool exists = is_below(move.column + reaches[j], move.from < 0 ? 0 : width);
        if constexpr (std::is_same_v<T, float>) {
          copy_async<1>(targets[i]->values + j, from + (source + offsets[j]), exists);
        } else if (exists) {
          values[i][j] = reinterpret_cast<const uint16_t*>(from)[source + offsets[j]];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < in_flight && !std::is_same_v<T, float>; ++i) {
      if (first + i * together < count) cuda::store(reinterpret_cast<uint16_t*>(targets[i]), values[i]);
    }
  }
}

__device__ __forceinline__ int input_at(const TiledAxis& axis, int first_position, int slot) {
  const int place = take(slot, axis.period), band = slot;
  return axis.origin + (first_position + place) * axis.stride + band * (axis.has_band_for_each_tap ? axis.dilation : 1);
}

__device__ __forceinline__ Position input_of(const Tiling& t, Position corner, int pixel) {
  const int column = input_at(t.columns, corner.column, take(pixel, t.columns.slots));
  const int row = input_at(t.rows, corner.row, take(pixel, t.rows.slots));
  return {corner.image + pixel, row, column};
}

/// Where one of the window's pixels lies in the input, or -1 in the padding. Windows overlap, and the last tile that
/// has a pixel *owns* it.
struct WindowPixel {
  int offset;
  bool is_owned;
};

__device__ __forceinline__ WindowPixel window_pixel(const Tiling& t, Position corner, int pixel) {
  const auto [image, row, column] = input_of(t, corner, pixel);
  const bool exists = image < t.batch && is_below(row, t.rows.in) && is_below(column, t.columns.in);
  const auto owns = [](const TiledAxis& axis, int first_position, int input) {
    const int next = first_position + axis.tile.size;
    return next >= axis.positions || input < axis.origin + next * axis.stride;
  };
  return {exists ? image * t.in.outer + row * t.in.row + column * t.in.column : -1,
          owns(t.rows, corner.row, row) && owns(t.columns, corner.column, column)};
}

template <class T>
__device__ __forceinline__ void stage_window(Four* to, const T* in, const Tiling& t, Position corner, int group,
                                             int chunk) {
  in += group * t.fold.channels.size * t.in.channel;
  if (t.is_folded()) {
    return stage_folded(to, in, t.in, t.window_pixels, t, chunk, t.columns.dilation, t.columns.in, [&](int pixel) {
      const Position at = input_of(t, corner, pixel);
      const bool has_row = at.image < t.batch && is_below(at.row, t.rows.in);
      return Move{has_row ? at.image * t.in.outer + at.row * t.in.row : -1, pixel * t.pitch(), at.column};
    });
  }
  const int first = chunk * t.chunk.size * cuda::pack_size<T>;
  stage(to, in + first * t.in.channel, t.in, t.window_pixels, t.chunk, t.in_channels - first, [&](int pixel) {
    return Move{window_pixel(t, corner, pixel).offset, pixel * t.pitch()};
  });
}

/// Fills the window from a load. A thread takes several packs at a time, so that it waits for their operands once.
/// What does not exist is computed as place 0, with no branch, and then left zero.
template <class T, class Load>
__device__ __forceinline__ void compute_window(Four* to, const Load& load, const Tiling& t, Position corner, int group,
                                               int chunk, bool may_store) {
  constexpr int pack = cuda::pack_size<T>, width = Load::width, pieces = pack / width;
  constexpr int together = width == 1 ? 2 : 4;
  const int count = t.window_pixels * t.chunk.size;
#pragma unroll 1
  for (int first = 0; first < count; first += together * threads) {
    typename Load::Fetched fetched[together][pieces];
    const auto for_each_piece = [&](int i, const auto& visit) {
      const int item = first + i * threads + static_cast<int>(threadIdx.x);
      const int pixel = width > 1 ? item / t.chunk.size : item % t.window_pixels;
      const int index = width > 1 ? item % t.chunk.size : item / t.window_pixels;
      const WindowPixel at = window_pixel(t, corner, pixel);
#pragma unroll
      for (int j = 0; j < pieces; ++j) {
        const int channel = (chunk * t.chunk.size + index) * pack + j * width;
        const bool exists = item < count && at.offset >= 0 && channel < t.in_channels;
        visit(j, exists ? at.offset + (group * t.in_channels + channel) * t.in.channel : 0, exists, at.is_owned);
      }
      return item < count ? to + pixel * t.pitch() + index : nullptr;
    };
#pragma unroll
    for (int i = 0; i < together; ++i)
      for_each_piece(i, [&](int j, int place, bool, bool) { fetched[i][j] = load.fetch(place); });
#pragma unroll
    for (int i = 0; i < together; ++i) {
      cuda::Pack<cuda::Pack<T, width>, pieces> values{};
      Four* const target = for_each_piece(i, [&](int j, int place, bool exists, bool is_owned) {
        const auto computed = load.finish(place, exists && may_store && is_owned, fetched[i][j]);
        if (exists) values[j] = computed;
      });
      if (target != nullptr) cuda::store(target->values, bit_cast<Four>(values));
    }
  }
}

/// Runs `count` steps, each of which fills one of two stages of shared memory while the step before it uses the other.
/// A first fill that has code of its own can use the registers that will hold the sums.
template <bool StartsApart = false, class Fill, class Use>
__device__ __forceinline__ void in_two_stages(Four* stages, int stage_packs, int count, const Fill& fill,
                                              const Use& use) {
  if constexpr (StartsApart) {
    fill(stages, 0);
    end_copy_group();
  }
#pragma unroll 1
  for (int step = StartsApart ? 0 : -1; step < count; ++step) {
    if (step + 1 < count) fill(stages + (step + 1) % 2 * stage_packs, step + 1);
    end_copy_group();
    if (step < 0) continue;
    wait_for_copy_groups<1>();
    __syncthreads();
    use(stages + step % 2 * stage_packs);
    __syncthreads();
  }
}

/// An operand as the tensor cores should get it: they would truncate an f32.
template <class T>
__device__ __forceinline__ Fragment rounded(Fragment fragment) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& word : fragment.values) word = product::round_to_tf32(__uint_as_float(word));
  }
  return fragment;
}

/// Adds the products of 16 rows with 8 columns, each two packs long.
template <class T>
__device__ __forceinline__ void multiply_add(Four& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  product::multiply_add<T>(sums[0], sums[1], sums[2], sums[3], a, b0, b1);
}

}  // namespace kiln::detail::conv::window
