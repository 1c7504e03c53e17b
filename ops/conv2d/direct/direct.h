#pragma once

#include "conv2d/common/tiles.h"

// Direct convolution on a GPU: the loops of definition.h, with no copy of the patches and no matrix units. Each file
// adds one idea to the one before it:
//
//   plain.cu          a thread for each output; it runs whatever the others do not cover
//   tile.cuh          a block copies a tile of the image to shared memory, where its threads reuse each pixel
//   tiled.cu          a thread keeps many sums in registers: the forward pass and the input gradient
//   streamed.cu       the same for wide f32 images, with copies that run ahead of the arithmetic
//   weight_grad.cu    the weight gradient, from the same tiles
//   direct_cuda.cpp   chooses among these
//
// The constants are worked out for an H100 or H200. Each of its multiprocessors has 228 KB of shared memory and 65,536
// registers, which its resident blocks share. So when a kernel asks for 3, 4, 5 or 6 resident blocks of 128 threads, a
// thread may have 168, 128, 96 or 80 registers. More blocks hide more of the wait for memory; too few registers spill.
//
// A constant that is called "chosen" does not follow from such limits, and has no measurement of its own. The times of
// the kernels as a whole are under "Kernels" and "Other convolutions" in docs/performance.md.
namespace kiln::detail::conv::direct {

/// A column of a filter, with the bias behind it, is then two 16-byte reads.
inline constexpr int max_filter_rows = 7;
/// Chosen. The weight gradient gives each column 8 of a block's 320 threads, which would allow 40.
inline constexpr int max_filter_columns = 16;
/// Each vertical stride has an inner loop of its own, and finding a spread input's pixel is then a shift.
inline constexpr int max_stride = 2;
/// The tiled kernels add two offsets in 32 bits, so a slice, the weight and the number of blocks must stay below this.
inline constexpr int max_extent = 1 << 30;

inline bool has_tiled_filter(const ConvGeometry& g) {
  return g.filter_height <= max_filter_rows && g.filter_width <= max_filter_columns &&
         std::max(g.stride_height, g.stride_width) <= max_stride && g.dilation_height == 1 && g.dilation_width == 1;
}

void correlate_plain(const Call& call);
void correlate_tiled(const Call& call);
bool can_stream(const Call& call);
void correlate_streamed(const Call& call);

// The weight gradient's first launch, and how many parts it leaves for the second: see common/add_parts.h.

void weight_grad_plain(const Call& call);
int plain_weight_grad_parts(const Call& call);
void weight_grad_tiled(const Call& call);
int tiled_weight_grad_parts(const Call& call);

}  // namespace kiln::detail::conv::direct
