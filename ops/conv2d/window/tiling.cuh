#pragma once

#include "kiln/kernel/access.cuh"

// Convolution on the tensor cores for any filter, stride, dilation and layout, in 16 bits or with TF32. It is for
// layers of few channels, where libraries leave most of their tiles empty.
//
// A block takes a tile of output pixels, and copies the input pixels under it, the window, to shared memory. There they
// lie channels-last whatever the tensor's layout, in packs of 16 bytes, a few packs of each pixel at a time: a chunk.
// The tensor cores take an address for each row of a matrix, so a tap is only an offset, and no patch is ever copied.
//
// A few channels, as in a first layer, would leave the packs mostly empty. There the filter's columns are *folded* into
// the channels: a pixel of the window holds all the values under one row of the filter, which is then one tap wide.
// A few output channels would leave the sums mostly empty. There each column of the filter gets sums of its own, as
// phases do below, and the block adds those up, shifted, as it stores them. Their weight gradient is *turned*: the
// window is of dy, and so can be folded.
//
//   tiling.cu         chooses the tiles and chunks
//   stage.cuh         copies to shared memory
//   correlate.cuh     the forward pass and the input gradient
//   weight_grad.cuh   the weight gradient
//   window.cu         launches those
//   work.cu           counts their work, for an estimate of their time
namespace kiln::detail::conv::window {

inline constexpr int warp_size = 32, warps = 4, threads = warps * warp_size;
/// The rows of the matrices that one instruction multiplies.
inline constexpr int side = 16;

/// The structs below hold only whole words, since `compile` writes them into the source of its kernels as constants.
/// That removes most of the arithmetic on indices, which otherwise takes longer than the products.
#ifdef __CUDACC_RTC__
inline constexpr bool has_constant_tiling = true;
#else
inline constexpr bool has_constant_tiling = false;
#endif

/// A number, with what `cuda::Divider` needs to divide by it.
struct Extent {
  int size, shift = 0;
  uint32_t multiplier;

  Extent(int64_t value = 1) : size(static_cast<int>(value)) {
    while ((int64_t{1} << shift) < value) ++shift;
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1);
  }
};

/// The rows or the columns of a correlation, cut into tiles.
///
/// Position `o` and tap `t` meet at input `origin + o * stride + t * dilation`. A spread input, that of a strided input
/// gradient, is never made: a position then stands for `phases` neighbouring outputs, `o * phases + shift - phase`, and
/// each phase has every so many of the filter's taps. The phases count as further output channels.
///
/// The window is laid out so that neighbouring positions read neighbouring slots: in bands of `period` slots, each of
/// which steps through the input by the stride. It has a band for each remainder of the stride or, where that would
/// hold more pixels, as under a wide dilation, one for each tap.
struct TiledAxis {
  int in, out, positions, origin, stride, dilation, shift, filter_taps;
  Extent taps, phases, tile, tiles, period, slots;
  int has_band_for_each_tap;
  int step;  // from a tile's first position to the next's: less than a tile where shifted sums need the rest

  constexpr int slot_of_tap(int tap) const {
    const int reach = tap * dilation;
    return has_band_for_each_tap ? tap * period.size : reach % stride * period.size + reach / stride;
  }
};

/// The strides of a tensor of rank 4. `is_packed` says that its channels can move 16 bytes at a time.
struct Steps {
  int outer, channel, row, column;
  int is_packed;
};

/// Folded channel `tap * channels + c` is channel c under that tap. With one tap, nothing is folded.
struct Fold {
  int taps;
  Extent channels;
};

/// What both kernels know of a call. Channels are those of one group, and `in_channels` those after folding.
struct Tiling {
  TiledAxis rows, columns;
  Fold fold;
  int batch, tile_images, tiles, window_pixels;
  int groups, in_channels, out_channels;
  Steps in, out;
  Extent chunk, chunks;  // the packs in a chunk, and the chunks in a pixel
  Extent taps;
  int stage_packs;  // all that a block keeps of one chunk of one tile
  int blocks, shared_bytes;

  constexpr bool is_folded() const { return fold.taps > 1; }
  /// From a pixel of the window to the next. An odd number of packs puts any eight neighbours in different banks.
  constexpr int pitch() const { return chunk.size | 1; }
  /// The packs under one output, in one chunk.
  constexpr int patch_packs() const { return taps.size * chunk.size; }
};

/// How many squares of `side` by `side` sums a warp of correlate.cuh keeps.
struct WarpTile {
  int pixels, channels;
};
inline constexpr WarpTile warp_tiles[] = {{2, 1}, {1, 2}, {2, 2}, {4, 2}, {2, 4}};

struct CorrelationTiling : Tiling {
  int warp_tile;
  Steps weight;               // `outer` is the output channel's
  int first_tap, group_step;  // in the weight
  Extent phase_channels;      // the output channels, rounded up to whole packs unless they are stored singly
  int shifts_sums;
  int stores_by_channel;  // whether neighbouring lanes store neighbouring channels, one each
  Extent channel_blocks;

  /// From a filter in shared memory to the next, with room for a last pack of zeros.
  constexpr int filter_pitch() const { return (patch_packs() + 1) | 1; }
};

/// A block of weight_grad.cu sums the gradients of 32 filters. Each warp keeps up to 5 strips, of `side` weights of
/// each filter: so a block has room for 3 by 3 taps of 32 channels, and the bias.
inline constexpr int block_filters = 32, warp_strips = 5;

struct WeightGradTiling : Tiling {
  int tile_pixels;  // rounded up to a multiple of `side`
  int strips;       // in a block
  int strip_warps;  // the warps that divide the strips among them. The others divide the pixels
  Extent filter_blocks, strip_blocks, group_blocks;
  Extent filter_packs;
  int parts;
  int is_turned;
};

/// The input, and then the weight and any bias, or dy and the parts.
struct Addresses {
  const void *in, *factors;
  void* third;
};

/// The sums of a block pass through shared memory on their way out, in rows of so many floats.
constexpr int sum_pitch(int channels) { return channels + 4; }

}  // namespace kiln::detail::conv::window
