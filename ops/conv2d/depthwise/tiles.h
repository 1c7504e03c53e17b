#pragma once

#include "conv2d/common/tiles.h"

// How tiles.cu cuts a depthwise convolution into tiles, which tiling_cuda.cpp chooses.
namespace kiln::detail::conv::depthwise_tiles {

inline constexpr int lanes = 32, warps = 8, run = 8;
inline constexpr int line = lanes + 1;  // from one place to the next, so that neighbours lie in other banks too
/// The blocks that a multiprocessor's registers hold.
inline constexpr int most_resident = 4;

/// A tile is a multiple of the spread, so that each starts at the same phase.
struct TiledAxis : Axis<int> {
  int tile, tiles, window;
  int first_input, tile_step;  ///< Of the first window, and from there to the next.
  int shift;                   ///< From the window's first input to the first output's first tap, in the spread input.
  /// The strands of a row of the filter, and the step from one of a strand's taps to the next.
  int strands, strand_step;
};

struct Tiling {
  TiledAxis rows, columns;
  int batch, channels;
  int images;  ///< In a tile.
  int tiles, blocks;
  /// For the weight's gradient a warp takes a piece, which is up to `run` taps of one strand. If those are few, so
  /// many warps share out each one's runs.
  int pieces, shares;

  KILN_HOST_DEVICE int runs_in_tile() const { return images * rows.tile * (columns.tile / run); }
  int slabs() const { return ceil_div(channels, lanes); }
  int64_t window_places() const { return int64_t{images} * rows.window * columns.window; }
  size_t shared_bytes() const {
    return (window_places() + int64_t{runs_in_tile()} * run + int64_t{shares} * rows.taps * columns.taps) * line *
           sizeof(float);
  }
};

void launch(const Call& call, const Tiling& tiling);

}  // namespace kiln::detail::conv::depthwise_tiles
